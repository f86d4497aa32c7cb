"""What each line of a code object names. Checked against Python 3.11 to 3.14."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
BY_OBJECT = ("vars", "dir")
_SLOTS = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")
_MUTATORS = frozenset(
    ("append", "appendleft", "extend", "add", "update", "pop", "popleft", "insert", "clear", "setdefault")
)
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")


class Chain(NamedTuple):
    """A variable or constant and the attributes taken from it, such as `self.config.width`."""

    scope: Literal["local", "global", "constant"]
    start: Any
    attributes: tuple[str, ...] = ()


Operands = list[Chain | None]  # None is an expression


@dataclass
class Line:
    chains: list[Chain] = field(default_factory=list)
    compared: list[Chain] = field(default_factory=list)  # classes that are only given to isinstance
    loose: set[str] = field(default_factory=set)  # attributes of an object that the line computes
    globals: set[str] = field(default_factory=set)  # that it stores or deletes
    cells: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    imports: list[tuple[str, int, tuple[str, ...]]] = field(default_factory=list)
    slot_calls: list[Operands] = field(default_factory=list)
    reflects: bool = False  # reads attributes that cannot be told, of an object that cannot be told
    mutates: bool = False

    def compares_tensor_type(self) -> bool:
        """As `type(x) is torch.Tensor` does."""
        names = [(chain.start, *chain.attributes) for chain in self.chains]
        asks = ("type",) in names or "__class__" in self.loose.union(each[-1] for each in names)
        return asks and any(each[-1] == "Tensor" for each in names)

    def names(self) -> set[str]:
        named = self.loose | self.globals | self.cells
        for chain in self.chains:
            named.update((chain.start, *chain.attributes))
        return named


@dataclass
class Reading:
    lines: dict[int | None, Line]
    reflections: dict[int, Operands]  # of getattr and its like, by the offset of the call


class _Step(NamedTuple):
    op: str
    value: Any
    line: int | None
    offset: int
    effect: int
    joins: bool  # a jump lands here


def read(code: CodeType) -> Reading:
    steps = list(_steps(code))
    lines: dict[int | None, Line] = defaultdict(Line)
    reflections: dict[int, Operands] = {}
    chained: set[int] = set()
    compared: set[int] = set()
    cells = {*code.co_freevars, *code.co_cellvars}
    for at, step in enumerate(steps):
        line = lines[step.line]
        if step.op.startswith(("STORE_", "DELETE_")):
            line.stored.add(step.value)
            line.mutates |= not step.op.endswith("_FAST")
        if step.op.endswith(("_DEREF", "_FAST", "_CLOSURE")) and step.value in cells:
            line.cells.add(step.value)
        if step.op in _LOCAL or step.op in _GLOBAL:
            chain, end = _chain(steps, at)
            chained.update(range(at + 1, end))
            (line.compared if at in compared else line.chains).append(chain)
            if step.op in _GLOBAL and step.value in ("isinstance", "issubclass"):
                compared.update(_last_operand_loads(steps, at + 1))
            elif step.op in _GLOBAL and step.value in (*BY_NAME, *BY_OBJECT):
                operands, call = _operands(steps, at + 1)
                line.reflects |= not operands
                reflections.update({one.offset: operands for one in _call_steps(steps, call)})
        elif step.op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.globals.add(step.value)
        elif step.op == "IMPORT_NAME":
            line.imports.append((step.value, steps[at - 2].value, steps[at - 1].value or ()))
        elif step.op in _ATTRIBUTE or step.op == "LOAD_SUPER_ATTR":
            line.mutates |= step.value in _MUTATORS
            if step.value == "__dict__" and (key := _constant_key(steps, at)):
                line.loose.add(key)
            elif at not in chained:
                line.loose.add(step.value)
                line.reflects |= step.value == "__dict__"
            if step.value in _SLOTS:
                line.slot_calls.append(_operands(steps, at + 1)[0])
        elif step.op == "MATCH_CLASS":
            line.loose.update(steps[at - 1].value)
            line.reflects |= bool(step.value)  # positional patterns
    return Reading(dict(lines), reflections)


def _steps(code: CodeType) -> Iterator[_Step]:
    """The instructions, with the versions' fused and renamed ones put in one form."""
    joins = False
    for one in dis.get_instructions(code):
        joins |= one.is_jump_target
        if one.opname in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        line = one.positions.lineno if one.positions else None
        op = one.opname.replace("_BORROW", "").replace("_CHECK", "").replace("SMALL_INT", "CONST")
        effect = dis.stack_effect(one.opcode, one.arg, jump=False)
        if op.count("_FAST") == 2:
            first, second = op.replace("_FAST_", "_FAST ").split()
            yield _Step(first, one.argval[0], line, one.offset, 1 if first == "LOAD_FAST" else -1, joins)
            yield _Step(second, one.argval[1], line, one.offset, 1 if second == "LOAD_FAST" else -1, False)
        else:
            op = "LOAD_METHOD" if op == "LOAD_ATTR" and effect else op
            op = "JUMP" if one.opcode in dis.hasjrel else op
            yield _Step(op, one.argval, line, one.offset, effect, joins)
        joins = False


def _chain(steps: list[_Step], at: int) -> tuple[Chain, int]:
    end = at + 1
    while steps[end].op in _ATTRIBUTE and not steps[end].joins:
        if steps[end].value == "__dict__" and _constant_key(steps, end):
            break
        end += 1
        if steps[end - 1].op != "LOAD_ATTR":
            break
    attributes = tuple(step.value for step in steps[at + 1 : end])
    return Chain("local" if steps[at].op in _LOCAL else "global", steps[at].value, attributes), end


def _constant_key(steps: list[_Step], at: int) -> str:
    """The `k` of `x.__dict__["k"]`, `x.__dict__.get("k")` or `"k" in x.__dict__`."""
    after = steps[at + 1 : at + 4]
    key = None
    if after[0].op == "CONTAINS_OP" and at >= 2 and steps[at - 1].op in _LOCAL and not steps[at - 1].joins:
        key = steps[at - 2] if steps[at - 2].op == "LOAD_CONST" else None
    elif after[0].op == "LOAD_CONST" and after[1].op in ("BINARY_SUBSCR", "STORE_SUBSCR"):
        key = after[0]
    elif after[0].op == "LOAD_METHOD" and after[0].value == "get":
        first = next(iter(_operands(steps, at + 2)[0]), None)
        return first.start if first and first.scope == "constant" and isinstance(first.start, str) else ""
    return key.value if key and isinstance(key.value, str) else ""


def _operands(steps: list[_Step], start: int) -> tuple[Operands, int]:
    """The arguments of the call whose function was just loaded, and where it is. Nothing if unclear."""
    stack: Operands = []
    start += steps[start].op == "PUSH_NULL"
    for at in range(start, len(steps)):
        step = steps[at]
        if step.op in ("PRECALL", "CALL") and step.value == len(stack) and steps[at - 1].op != "PRECALL":
            return stack, at
        if step.op in ("JUMP", "SWAP", "COPY", "RETURN_VALUE") or step.joins:
            break
        if step.effect == 1 and step.op == "LOAD_CONST":
            stack.append(Chain("constant", step.value))
        elif step.effect == 1 and (step.op in _LOCAL or step.op in _GLOBAL):
            stack.append(Chain("local" if step.op in _LOCAL else "global", step.value))
        elif step.op == "LOAD_ATTR" and stack and (top := stack[-1]):
            stack[-1] = top._replace(attributes=(*top.attributes, step.value))
        elif step.effect > 0 and step.op != "LOAD_METHOD":
            stack += [None] * step.effect
        elif step.op != "KW_NAMES":
            size = len(stack) + step.effect
            if size < 1 or not stack:
                break
            stack = stack[: min(size, len(stack)) - 1]
            stack += [None] * (size - len(stack))
    return [], len(steps)


def _call_steps(steps: list[_Step], call: int) -> list[_Step]:
    return steps[call : call + 1 + (call < len(steps) and steps[call].op == "PRECALL")]


def _last_operand_loads(steps: list[_Step], start: int) -> range:
    """The steps that load the classes in `isinstance(x, a.B)` or `isinstance(x, (A, B))`."""
    operands, call = _operands(steps, start)
    if len(operands) != 2:
        return range(0)
    at, wanted = call, 1
    while wanted and at > start:
        at -= 1
        if steps[at].op not in (*_LOCAL, *_GLOBAL, "LOAD_ATTR", "BUILD_TUPLE"):
            return range(0)
        wanted -= steps[at].effect
    return range(at, call)
