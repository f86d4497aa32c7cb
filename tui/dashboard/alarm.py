"""The terminal's title and bell, for a user who is in another window."""

import os
from collections.abc import Callable, Sequence

from ...core.protocol.alerts import AlertKind
from .drawing.ink import RED
from .view import View

_WORDS: dict[AlertKind, str] = {
    "failed": "FAILED",
    "nan": "NaN",
    "overflow": "OVERFLOW",
    "stalled": "STALLED",
    "finished": "done",
}  # the most pressing first
_SAVE, _RESTORE = "\x1b[22;2t", "\x1b[23;2t"
_UNTITLED = ("linux", "dumb", "vt100", "vt220")  # these would print the sequence
_LONGEST_NAME = 60


class Alarm:
    def __init__(self, views: Sequence[View], write: Callable[[str], None], ascii_only: bool) -> None:
        self._views, self._write, self._ascii_only = views, write, ascii_only
        self._unseen: list[tuple[AlertKind, View]] = []
        self._title: str | None = None  # None while the terminal has its own

    def sound(self) -> None:
        """One bell for all that is new, and a title that says so until a key is pressed."""
        new = [(view, alert) for view in self._views for alert in view.take_alerts()]
        new = [(view, alert) for view, alert in new if alert.kind != "finished" or "stop" not in view.awaited]
        for view, alert in new:
            self._unseen.append((alert.kind, view))
            named = view.state.overflow is not None and view.state.overflow.message == alert.message
            if alert.kind in ("nan", "overflow") and not named:  # the others have banners
                view.say(alert.message, RED)
        if new:
            self._write("\a")
        self._unseen = [(kind, view) for kind, view in dict.fromkeys(self._unseen) if _lasts(kind, view)]
        if (title := self._wording()) != self._title and os.environ.get("TERM") not in _UNTITLED:
            self._write((_SAVE if self._title is None else "") + _titled(title))
            self._title = title

    def acknowledge(self) -> None:
        self._unseen = []

    def farewell(self) -> str:
        """What gives the terminal its title back. One that cannot recall it is left with none."""
        titled, self._title = self._title is not None, None
        return _titled("") + _RESTORE if titled else ""

    def _wording(self) -> str:
        title = f"cgtop {self._views[0].name[:_LONGEST_NAME]}" if self._views[0].state.started else "cgtop"
        if len(self._views) > 1:
            title = f"cgtop, {len(self._views)} runs"
        if self._unseen:
            kind, view = min(self._unseen, key=lambda each: list(_WORDS).index(each[0]))
            title = f"{_WORDS[kind]}: {view.name[:_LONGEST_NAME]} - cgtop"
        return title.encode("ascii", "replace").decode() if self._ascii_only else title


def _lasts(kind: AlertKind, view: View) -> bool:
    if kind == "stalled":
        return view.state.stalled is not None
    return view.over or kind in ("nan", "overflow")


def _titled(title: str) -> str:
    return f"\x1b]2;{title}\x1b\\"
