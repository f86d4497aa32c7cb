"""Whether a hook uses one of its parameters, or at most passes it on to methods that do not."""

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

from ..purity.names import nested_in
from ..purity.places import Site
from ..purity.sealing.trust import is_torch

_SEE_ALL_VARIABLES = frozenset(("locals", "vars", "eval", "exec", "f_locals"))
_DEEPEST = 8


def first_use(hook: Any, parameter: int | str, depth: int = 0) -> Site | None:
    """`parameter` is a position after `self`, or a keyword. What cannot be read counts as a use."""
    owner = None
    while True:
        if isinstance(hook, MethodType) and owner is None:
            owner, hook = hook.__self__, hook.__func__
        elif isinstance(hook, FunctionType) and is_torch(hook.__code__.co_filename):
            hook = getattr(hook, "__wrapped__", None)  # autocast, grad modes and torch.compile
        else:
            break
    if not isinstance(hook, FunctionType):
        return Site()
    code = hook.__code__
    name = _variable(code, parameter + (owner is not None) if isinstance(parameter, int) else parameter)
    if not name or name in code.co_cellvars or depth > _DEEPEST or _SEE_ALL_VARIABLES & {*code.co_names}:
        return Site(code.co_filename, code.co_firstlineno)
    for load in _loads(code, name):
        site = Site(code.co_filename, (load and load.lineno) or code.co_firstlineno)
        passed = _passed_to(hook, owner, name, load) if load and owner is not None else None
        if passed is None:
            return site
        if use := first_use(*passed, depth + 1):
            return use if use.file else site
    return None


def _variable(code: CodeType, parameter: int | str) -> str:
    """The one that receives it, which may be `*args`."""
    named = code.co_argcount + code.co_kwonlyargcount
    if isinstance(parameter, str):
        return parameter if parameter in code.co_varnames[:named] else ""
    if parameter < code.co_argcount:
        return code.co_varnames[parameter]
    return code.co_varnames[named] if code.co_flags & inspect.CO_VARARGS else ""


def _loads(code: CodeType, name: str) -> Iterator[dis.Positions | None]:
    for each in dis.get_instructions(code):
        names = _names(each)
        if "LOAD_FAST" in each.opname and name in names:
            yield each.positions if len(names) == 1 else None


def _assigns(code: CodeType, name: str) -> bool:
    return any(
        each.opname.startswith(("STORE_FAST", "STORE_DEREF")) and name in _names(each)
        for inner in (code, *nested_in(code))
        for each in dis.get_instructions(inner)
    )


def _names(step: dis.Instruction) -> tuple[object, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _passed_to(
    function: FunctionType, owner: object, name: str, load: dis.Positions
) -> tuple[object, int | str] | None:
    """The method and its parameter, if this load is a whole argument of `self.method` or `super().method`."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # it is being edited
        return None
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        given = [*enumerate(call.args), *((each.arg, each.value) for each in call.keywords)]
        for parameter, node in given:
            here = (node.lineno, node.col_offset) == (load.lineno, load.col_offset)
            if here and isinstance(node, ast.Name) and node.id == name and parameter is not None:
                spread = any(isinstance(each, ast.Starred) for each in call.args)
                return None if spread else (_method(call.func, function, owner), parameter)
    return None


def _method(callee: ast.expr, function: FunctionType, owner: object) -> object:
    code = function.__code__
    if isinstance(callee, ast.Attribute) and not _assigns(code, code.co_varnames[0]):
        holder = ast.unparse(callee.value)
        with suppress(AttributeError, ValueError):
            if holder == code.co_varnames[0] and callee.attr not in vars(owner):
                if isinstance(member := inspect.getattr_static(owner, callee.attr), FunctionType):
                    return MethodType(member, owner)
            elif holder == "super()":
                cell = (function.__closure__ or ())[code.co_freevars.index("__class__")]
                return getattr(super(cell.cell_contents, owner), callee.attr)
    return None
