"""Why a call's Python must keep running."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ._torch import MODULE_TABLES

Kind = Literal["changes", "reads", "calls", "too-large", "unsettled"]


@dataclass(frozen=True)
class Impurity:
    """`unsettled` is no verdict: it asks for another watched call."""

    kind: Kind
    message: str
    fix: str = ""
    file: str = ""
    line: int = 0


class SourceLine(NamedTuple):
    file: str = ""
    line: int = 0


class Path(NamedTuple):
    """How a value was reached, such as `cfg` and then `['aux']`."""

    parent: "Path | None"
    step: str
    name: str = ""  # the variable or attribute, if the step is one

    def steps(self) -> list["Path"]:
        """The last step comes first."""
        found: list[Path] = []
        path: Path | None = self
        while path is not None:
            found.append(path)
            path = path.parent
        return found

    def attribute(self, name: str) -> "Path":
        return Path(self, f".{name}", name)

    def item(self, key: object) -> "Path":
        if self.name in MODULE_TABLES and self.parent and isinstance(key, str):
            return Path(self.parent, f"[{key}]" if key.isdigit() else f".{key}", key)
        return Path(self, f"[{key!r}]" if type(key) in (str, int, bytes) else "[…]")

    def __str__(self) -> str:
        return "".join(path.step for path in reversed(self.steps())).removeprefix(".")
