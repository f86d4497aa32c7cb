"""Knows a call's arguments again without taking them apart, since most calls are like the one before."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..graphs.containers import opened
from ..graphs.nesting import Foreign, Node, flatten
from ..purity._torch import forms_check, without_function_modes

T = TypeVar("T", bound=Hashable)
Unpack = Callable[[Any, Any], list[Tensor] | None]

MOST_KNOWN = 16
MOST_RECENT = 4  # kinds of call that may take turns and yet be quick


class Recognizer(Generic[T]):
    """`describe` is given the tensors and the rest. Of a tensor it may use what `forms_check` checks."""

    def __init__(self, describe: Callable[[list[Tensor], Node], T]) -> None:
        self._describe = describe
        self._known: dict[tuple[Node, T], tuple[Unpack, T] | None] = {}  # None: it has come once
        self._recent: list[tuple[Unpack, Callable[..., object], T]] = []

    def __call__(self, args: Any, kwargs: Any) -> tuple[list[Tensor], T]:
        """Equal descriptions are mostly the same object, and so are quick to compare."""
        for unpack, forms, described in self._recent:
            if (leaves := unpack(args, kwargs)) is not None and forms(*leaves):
                return leaves, described
        leaves, node = flatten((args, kwargs))
        described = self._describe(leaves, node)
        try:
            is_new = (key := (node, described)) not in self._known
        except TypeError:  # a constant that has no hash
            return leaves, described
        if is_new:
            if len(self._known) >= MOST_KNOWN:
                self._known.clear()
            self._known[key] = None
            return leaves, described
        unpack, described = self._known[key] = self._known[key] or (_unpacker(node), described)
        if unpack(args, kwargs) is not None:
            with without_function_modes():
                self._recent = [(unpack, forms_check(leaves), described), *self._recent[: MOST_RECENT - 1]]
        return leaves, described


def _unpacker(node: Node) -> Unpack:
    """It gives the tensors, if all else is as in `node`, and if they are distinct and have no attributes."""
    scope: dict[str, Any] = {"Tensor": Tensor, "opened": opened}
    lines: list[str] = []
    leaves: list[str] = []

    def constant(value: object) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def require(condition: str) -> None:
        lines.append(f"if not ({condition}): return None")

    def check(name: str, node: Node) -> None:
        kind = constant(node.kind)
        if node.kind is Tensor:
            require(f"isinstance({name}, Tensor) and not {name}.__dict__")
            leaves.append(name)
        elif node.kind is Foreign:
            require("False")
        elif node.children is None:
            value = constant(node.keys)
            by_value = not isinstance(node.keys, float) or node.keys != 0  # 0.0 equals -0.0
            require(f"{name} is {value}" + f" or type({name}) is {kind} and {name} == {value}" * by_value)
        else:
            require(f"type({name}) is {kind}")
            if node.kind not in (tuple, list, dict):
                require(f"(parts := opened({name})) and parts[0] == {constant(node.keys)}")
                lines.append(f"{name} = parts[1]")
            if node.kind is dict and node.keys:
                require(f"tuple({name}) == {constant(node.keys)}")
            else:
                require(f"len({name}) == {len(node.children)}")
            if names := [f"{name}_{index}" for index in range(len(node.children))]:
                lines.append(f"{', '.join(names)}, = {name}{'.values()' * (node.kind is dict)}")
            for inner, child in zip(names, node.children, strict=True):
                check(inner, child)

    for name, child in zip(("args", "kwargs"), node.children or (), strict=True):
        check(name, child)
    if len(leaves) > 1:
        require(f"len({{{', '.join(f'id({name})' for name in leaves)}}}) == {len(leaves)}")
    lines.append(f"return [{', '.join(leaves)}]")
    source = "def unpack(args, kwargs):\n" + "".join(f"    {line}\n" for line in lines)
    exec(compile(source, __file__, "exec"), scope)
    return scope["unpack"]
