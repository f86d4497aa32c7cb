"""What the code that calls `self.log` or a metric does with the call's result and its errors."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from ..purity.places import frames_inside, is_plumbing, is_user

# In a statement with one of these, the caller may be C code, which keeps the result.
_CALL_BACK = frozenset(("map", "starmap", "extend", "update", "sort"))


def drops_result(frame: FrameType | None) -> bool:
    """Whether the call that the frame is making is a statement of its own."""
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and _pops_after(frame.f_code, frame.f_lasti)


def may_catch(frame: FrameType) -> bool:
    """Whether the user's code in the step has a handler for an error of the call that the frame is making."""
    return any(is_user(each) and _is_tried(each.f_code, each.f_lasti) for each in frames_inside(frame))


@lru_cache(maxsize=256)
def _pops_after(code: CodeType, offset: int) -> bool:
    steps = list(dis.get_instructions(code))
    after = next(at for at, each in enumerate(steps) if each.offset > offset)
    call = steps[after - 1].positions or dis.Positions()
    lines = range(call.lineno or 0, (call.end_lineno or 0) + 1)
    named = (each for each in steps if each.opcode in dis.hasname and each.argval in _CALL_BACK)
    calls_back = any(each.positions and each.positions.lineno in lines for each in named)
    return steps[after].opname == "POP_TOP" and not calls_back


@lru_cache(maxsize=1024)
def _is_tried(code: CodeType, offset: int) -> bool:
    """It goes from handler to handler, outwards. A `with` block's passes an error on, but for `suppress`."""
    bytecode = dis.Bytecode(code)
    ops, entries = {each.offset: each.opname for each in bytecode}, vars(bytecode)["exception_entries"]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        entries, offset = [each for each in entries if each is not entry], entry.target
        is_with = ops.get(offset + 2) == "WITH_EXCEPT_START"
        if ops[offset] == "PUSH_EXC_INFO" and (not is_with or "suppress" in code.co_names):
            return True
    return False
