"""The script that cgtop is running in this process, whose run `graphed`, `watch` and the callback join."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from .guest import GuestStep
from .run_control import RunControl


class EnclosingScript(Protocol):
    control: RunControl

    def calling(self, guest: GuestStep) -> AbstractContextManager[None]:
        """Around each call of a graphed step."""

    def fitting(self, manual: bool) -> AbstractContextManager[None]:
        """While Lightning's loop has the steps. Under `manual` optimization the script counts them."""

    def stepped(self) -> None:
        """That loop has ended one."""

    def watch(self, *args: Any) -> Any:
        """A `Run`, from its arguments."""


class Enclosing:
    script: ClassVar[EnclosingScript | None] = None
