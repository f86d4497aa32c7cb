"""Runs a call under this thread's trace and profile hooks, and notes what its lines name and call."""

import builtins
import gc
import importlib.util
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any, SupportsInt

import torch

from ...graphs._torch import never_compile
from ..places import author_of_file
from . import _torch, bytecode, harmless, trust
from .bytecode import Chain, Line, Operands
from .handed import Handed
from .impurity import SourceLine
from .peeking import FORWARDERS, UNKNOWN, class_member, members_of, peek

_REFLECTORS = {id(getattr(builtins, name)): name for name in (*bytecode.BY_NAME, *bytecode.BY_OBJECT)}
_CHECKS_PROTOCOL = type(SupportsInt).__instancecheck__.__code__
_FORMATTED_NAME = re.compile(r"\.([A-Za-z_]\w*)(?=[^{}]*[{}])")
_GUARDED_GLOBAL = re.compile(r"\bG\['([^']+)'\]((?:\.\w+)*)")
_GUARDED_NAME = re.compile(r"(?<=[\w\])])\.([A-Za-z_]\w*)|'([A-Za-z_]\w*)'")


def owner_key(value: object) -> Any:
    """Attributes are noted for a class, since instances come and go, or for a Python module."""
    return value if issubclass(type(value), type | ModuleType) else type(value)


@dataclass
class CallTrace:
    """All that one call could have read, as names. Two calls that take the same path leave equal traces."""

    codes: set[CodeType] = field(default_factory=set)
    attributes: dict[Any, set[str]] = field(default_factory=lambda: defaultdict(set))  # by owner_key
    loose: set[str] = field(default_factory=set)  # attributes of any object
    cells: set[str] = field(default_factory=set)
    scopes: dict[int, dict[str, Any]] = field(default_factory=dict)
    globals: set[tuple[int, str]] = field(default_factory=set)  # a scope's id, and a name in it
    used: set[int] = field(default_factory=set)  # ids of classes that were named for more than isinstance
    compared: set[int] = field(default_factory=set)
    passed: set[ModuleType] = field(default_factory=set)  # Python modules that were used as values
    wide: dict[Any, SourceLine] = field(default_factory=dict)  # owners of which any attribute may be read
    compiled: bool = False
    # The rest is no part of what was read.
    handed: Handed = field(default_factory=Handed)
    variables: dict[tuple[CodeType, str], SourceLine] = field(
        default_factory=dict
    )  # that were loaded, and where
    made: set[CodeType] = field(default_factory=set)  # inner functions of the code that ran
    calls: dict[tuple[str, SourceLine], None] = field(default_factory=dict)
    reads: dict[tuple[str, SourceLine], None] = field(default_factory=dict)
    lines: list[tuple[Line, SourceLine]] = field(default_factory=list)
    type_check: SourceLine | None = None  # a line of the user's that asks for a tensor's exact class
    updates: Counter[int] = field(default_factory=Counter)  # calls of a stock `step`, by the optimizer's id
    displaced: bool = False
    fault: str = ""  # of the tracer itself, which has then missed something

    def covers(self, other: "CallTrace") -> bool:
        return (
            other.codes <= self.codes
            and other.loose <= self.loose
            and other.cells <= self.cells
            and other.globals <= self.globals
            and other.passed <= self.passed
            and other.wide.keys() <= self.wide.keys()
            and all(names <= self.attributes.get(key, set()) for key, names in other.attributes.items())
        )


def hook_holder() -> str:
    """Who would lose its hook. Coverage only misses the lines of the watched call."""
    if sys.getprofile() is not None:
        return "profiler"
    tracer = sys.gettrace()
    if tracer is None:
        return ""
    home = getattr(tracer, "__module__", None) or type(tracer).__module__
    return "" if home.startswith("coverage") else "debugger"


@lru_cache(maxsize=8192)
def _reading(code: CodeType, _file: str) -> bytecode.Reading:
    return bytecode.read(code)


class Tracer:
    def __init__(
        self, trusted: tuple[str, ...], opaque: Collection[int], callbacks: Iterable[CodeType]
    ) -> None:
        self._callbacks = set(map(id, callbacks))
        self.trace = CallTrace()
        self._trusted, self._opaque = trusted, opaque
        self._treatments: dict[int, tuple[trust.Treatment, CodeType]] = {}
        self._readings: dict[int, bytecode.Reading] = {}
        self._seen: set[tuple[int, int | None]] = set()
        self._rewritten: dict[CodeType, dict[str, Any]] = {}
        self._hidden = self._collecting = False
        self._thread = threading.get_ident()
        self._base: FrameType | None = None
        # Bound once: a frame is watched if its f_trace is this very object.
        self._on_line, self._on_c_call = self._line, self._c_call

    def run(self, fn: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
        outer, on_call = sys.gettrace(), self._call
        self._base = sys._getframe()
        with torch.autograd.set_multithreading_enabled(False):
            gc.callbacks.append(self._collection)
            sys.setprofile(self._on_c_call)
            sys.settrace(on_call)
            try:
                result = fn(*args, **kwargs)
            finally:
                tracer, profiler = sys.gettrace(), sys.getprofile()
                # A debugger that the call itself started keeps its hook.
                if tracer is on_call or tracer is None:
                    sys.settrace(outer)
                if profiler is self._on_c_call:
                    sys.setprofile(None)
                self._base = None
                with suppress(ValueError):  # the call may have emptied the list
                    gc.callbacks.remove(self._collection)
        self.trace.displaced = tracer is not on_call or profiler is not self._on_c_call
        self._safely(self._finish)
        return result

    @never_compile
    def _collection(self, phase: str, info: object) -> None:
        """The finalizers of old garbage run at any time, and are no part of the call."""
        if threading.get_ident() == self._thread:
            self._collecting = phase == "start"

    def _finish(self) -> None:
        self.trace.handed.drop_temporaries()
        for original, scope in self._rewritten.items():
            self._note_dynamo_guards(original, scope)

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """An exception in a hook would be raised in the line that is being watched."""
        try:
            return None if self.trace.fault else work(*args)
        except Exception as error:
            self.trace.fault = repr(error)
            return None

    @never_compile
    def _call(self, frame: FrameType, event: str, arg: object) -> Any:
        return self._safely(self._enter, frame)

    def _enter(self, frame: FrameType) -> Any:
        if self._hidden or self._collecting:
            return None
        code, caller = frame.f_code, frame.f_back
        known = self._treatments.get(id(code))
        if known is None:
            trusted = code.co_filename.startswith(self._trusted)
            known = "ignored" if trusted else trust.treatment(code.co_filename, code.co_name), code
            if _torch.is_dynamo_guard(frame):  # what these name is noted with the code that they guard
                known = "hidden", code
            if any(code is getattr(each, "__code__", None) for each in gc.callbacks):  # may run at any time
                known = "hidden", code
            if (original := _torch.original_of(code)) is not None:
                self._rewritten[original] = frame.f_globals
                known = "watched", code
            self._treatments[id(code)] = known
        treatment = known[0]
        if treatment == "ignored" and code.co_name == "step" and trust.is_torch(code.co_filename):
            self.trace.updates[id(frame.f_locals.get("self"))] += 1
        if code is _CHECKS_PROTOCOL:
            self.trace.loose.update(members_of(frame.f_locals["cls"]))
        if treatment in ("ignored", "wrapper"):
            return None
        if treatment == "hidden":
            self._hidden, frame.f_trace_lines = True, False
            sys.setprofile(None)
            return self._unhide
        while caller is not None and self._treatments.get(id(caller.f_code), ("",))[0] == "wrapper":
            caller = caller.f_back
        from_watched = caller is self._base or (caller is not None and caller.f_trace is self._on_line)
        if treatment == "follows" and not from_watched and id(code) not in self._callbacks:
            return None
        if self._opaque and self._is_opaque(frame):
            return None
        if id(code) not in self._readings:
            self._meet(frame)
        if not from_watched:
            for name, value in frame.f_locals.items():
                self.trace.handed.add(code, name, value)
        if (line := self._readings[id(code)].lines.get(None)) is not None:
            self._note(line, frame, None)
        return self._on_line

    @never_compile
    def _unhide(self, frame: FrameType, event: str, arg: object) -> Any:
        if event == "return":
            self._hidden = False
            sys.setprofile(self._on_c_call)
        return self._unhide

    def _is_opaque(self, frame: FrameType) -> bool:
        """A method of an opaque object. Properties and getters hand state to the caller, so are watched."""
        code = frame.f_code
        if not code.co_argcount or id(owner := frame.f_locals.get(code.co_varnames[0])) not in self._opaque:
            return False
        member = class_member(type(owner), code.co_name)
        return callable(member) and not code.co_name.startswith(("__get", "get_"))

    def _meet(self, frame: FrameType) -> None:
        code = frame.f_code
        self._readings[id(code)] = _reading(code, code.co_filename)
        if author_of_file(code.co_filename) == "user":
            for number, line in self._readings[id(code)].lines.items():
                if number and line.compares_tensor_type():
                    self.trace.type_check = SourceLine(code.co_filename, number)
        self.trace.codes.add(code)
        self.trace.made.update(inner for inner in code.co_consts if isinstance(inner, CodeType))

    @never_compile
    def _line(self, frame: FrameType, event: str, arg: object) -> Any:
        if event == "line" and (line := self._readings[id(frame.f_code)].lines.get(frame.f_lineno)):
            self._safely(self._note, line, frame, frame.f_lineno)
        return self._on_line

    def _note(self, line: Line, frame: FrameType, number: int | None) -> None:
        trace, scope = self.trace, frame.f_globals
        if (id(frame.f_code), number) not in self._seen:
            self._seen.add((id(frame.f_code), number))
            self._note_once(line, frame)
        for name in line.globals:
            self._global(scope, name)
        variables = frame.f_locals
        for chains, named in ((line.chains, trace.used), (line.compared, trace.compared)):
            for chain in chains:
                if chain.scope == "global":
                    value = self._global(scope, chain.start)
                else:
                    value = variables.get(chain.start, UNKNOWN)
                if chain.start in line.stored or number is None:
                    value = UNKNOWN
                for name in chain.attributes:
                    if name == "__dict__":
                        self._widen(value, frame)
                    value = self._attribute(value, name)
                    if name in line.stored:
                        value = UNKNOWN
                if issubclass(type(value), type):
                    named.add(id(value))
                elif issubclass(type(value), ModuleType):
                    trace.passed.add(value)
        for operands in line.slot_calls:
            names = [name for one in operands[:2] if type(name := self._value(one, frame)) is str]
            trace.loose.update(names)
            if not names or any(one and one.start in line.stored for one in operands[:1]):
                self._widen(UNKNOWN, frame)

    def _note_once(self, line: Line, frame: FrameType) -> None:
        trace, place = self.trace, self._place(frame)
        trace.lines.append((line, place))
        trace.loose |= line.loose
        trace.cells |= line.cells
        for name in (*(chain.start for chain in line.chains), *line.cells):
            trace.variables.setdefault((frame.f_code, name), place)
        if line.reflects:
            self._widen(UNKNOWN, frame)
        named = line.loose.union(*(chain.attributes for chain in line.chains))
        for name in named & _torch.ADDRESSES - trust.allowed_in(frame.f_code.co_filename):
            trace.reads[name, place] = None
        for name, level, members in line.imports:
            package = frame.f_globals.get("__package__")
            if level and not package:
                continue
            module = sys.modules.get(importlib.util.resolve_name("." * level + name, package))
            if module is not None:
                trace.attributes[module].update(members)
                if line.chains:  # it may be used before the next line's event can see it
                    trace.passed.update((module, sys.modules[module.__name__.partition(".")[0]]))

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        self.trace.scopes[id(scope)] = scope
        self.trace.globals.add((id(scope), name))
        return scope[name] if name in scope else vars(builtins).get(name, UNKNOWN)

    def _attribute(self, owner: object, name: str) -> Any:
        if owner is UNKNOWN:
            self.trace.loose.add(name)
            return UNKNOWN
        key = owner_key(owner)
        self.trace.attributes[key].add(name)
        if issubclass(type(owner), FORWARDERS):
            self.trace.loose.add(name)
        return peek(owner, name)

    def _value(self, chain: Chain | None, frame: FrameType) -> Any:
        if chain is None:
            return UNKNOWN
        value = chain.start
        if chain.scope != "constant":
            value = (frame.f_locals if chain.scope == "local" else frame.f_globals).get(value, UNKNOWN)
        for name in chain.attributes:
            value = value if value is UNKNOWN else peek(value, name)
        return value

    def _widen(self, owner: object, frame: FrameType) -> None:
        key = object if owner is UNKNOWN or issubclass(type(owner), FORWARDERS) else owner_key(owner)
        if key not in self.trace.wide:
            self.trace.wide[key] = self._place(frame)

    @never_compile
    def _c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and frame.f_trace is self._on_line:
            self._safely(self._note_c_call, frame, function)

    def _note_c_call(self, frame: FrameType, function: Any) -> None:
        if id(function) in _REFLECTORS:
            operands = self._readings[id(frame.f_code)].reflections.get(frame.f_lasti, [])
            self._reflect(_REFLECTORS[id(function)], operands, frame)
        elif function is globals:
            for name in list(frame.f_globals):
                if not name.startswith("__"):
                    self._global(frame.f_globals, name)
            self.trace.globals.add((id(frame.f_globals), ""))
            self.trace.lines.append((Line(globals=set(frame.f_globals)), self._place(frame)))
        elif function.__name__ in ("format", "format_map") and isinstance(function.__self__, str):
            self.trace.loose.update(_FORMATTED_NAME.findall(function.__self__))
        elif function is locals:
            self.trace.cells.update(frame.f_code.co_freevars)
        elif not (
            harmless.may_call(function) or function.__name__ in trust.allowed_in(frame.f_code.co_filename)
        ):
            self.trace.calls[harmless.name_of(function), self._place(frame)] = None

    def _reflect(self, function: str, operands: Operands, frame: FrameType) -> None:
        owner, name = (self._value(one, frame) for one in (*operands, None, None)[:2])
        if function in bytecode.BY_OBJECT or type(name) is not str or name == "__dict__":
            self._widen(owner, frame)
            return
        self._attribute(owner, name)
        place = self._place(frame)
        self.trace.lines.append((Line(loose={name}, mutates=function in ("setattr", "delattr")), place))
        if name in _torch.ADDRESSES:
            self.trace.reads[name, place] = None

    def _note_dynamo_guards(self, original: CodeType, scope: dict[str, Any]) -> None:
        """The Python that was compiled does not run, but Dynamo's guards name all that it depends on."""
        trace, text = self.trace, _torch.dynamo_guards(original)
        trace.compiled = True
        trace.codes.add(original)
        trace.cells.update(original.co_freevars)
        for name, attributes in set(_GUARDED_GLOBAL.findall(text)):
            value = UNKNOWN if name.startswith("__builtins_dict") else self._global(scope, name)
            for attribute in attributes.split(".")[1:]:
                value = self._attribute(value, attribute)
        trace.loose.update(a or b for a, b in _GUARDED_NAME.findall(_GUARDED_GLOBAL.sub("G", text)))

    def _place(self, start: FrameType) -> SourceLine:
        """The user's innermost line, or else the library's."""
        frame: FrameType | None = start
        while frame is not None and frame is not self._base:
            if author_of_file(frame.f_code.co_filename) == "user":
                start = frame
                break
            frame = frame.f_back
        return SourceLine(start.f_code.co_filename, start.f_lineno or start.f_code.co_firstlineno)
