"""The names that compiled code uses."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType


def nested_in(code: CodeType) -> Iterator[CodeType]:
    """Its inner functions, classes and comprehensions, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_in(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, and the text that it may use as a key."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> frozenset[str]:
    """Not `step` for `optimizer.step()`: a script's loop may well have a variable of that name."""
    names = {
        one.argval for one in dis.get_instructions(code) if one.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    }
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= globals_in(constant)
    return names_in(code) if "globals" in names else frozenset(names)


@lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> tuple[str, ...]:
    return tuple(one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME")
