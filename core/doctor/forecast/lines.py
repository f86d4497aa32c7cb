"""Follows the user's lines as a probe runs them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from ...purity._torch import without_function_modes
from ...purity.names import names_in
from ...purity.places import Site, author_of_file, frames_inside, is_user, site_of
from ...purity.variables import Variable

Place = tuple[str, int]
NOTABLE = frozenset(("step", "random", "getrandbits", "seed"))


class Abandoned(BaseException):
    """The probe cannot go on. It is no Exception, so that the user's handlers let it through."""


@dataclass
class Atlas:
    """What the probes of one examination share."""

    paths: Mapping[int, str]  # of the modules, by id
    user_names: set[str]  # in the user's code that has run
    sites: dict[Place, Site] = field(default_factory=dict)
    codes: dict[int, tuple[CodeType, bool]] = field(default_factory=dict)  # and whether it is the user's

    def site_at(self, frame: FrameType | None) -> Site:
        """As the line was when it first ran."""
        if frame is None:
            return Site()
        place = frame.f_code.co_filename, frame.f_lineno
        if place not in self.sites:
            self.sites[place] = self.exact_site(frame)
        return self.sites[place]

    def exact_site(self, frame: FrameType) -> Site:
        return site_of([(one, one.f_lineno) for one in frames_inside(frame)], self.paths)


class Lines:
    """`watched` variables are compared after each line, to learn which one changes them."""

    def __init__(self, atlas: Atlas, watched: Iterable[Variable], limit: float) -> None:
        self.log: list[Site] = []
        self.writes: dict[Variable, Site] = {}
        self._atlas, self._limit = atlas, limit
        self._watched = {variable: variable.get() for variable in watched}
        self._running: Site | None = None
        self._current: dict[int, Site] = {}  # the line that each live frame is on
        # For each line, where its frame went next each time, and when.
        self._turns: dict[Place, list[tuple[int, int]]] = defaultdict(list)

    @contextmanager
    def following(self, begun: Callable[[], object], called: Callable[[FrameType], None]) -> Iterator[None]:
        """`begun` is called at the first of the user's lines, `called` with the frame of a NOTABLE method."""
        self._begun, self._called = begun, called
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def decision(self, later: "Lines", moment: int, counts: Callable[[Site], bool]) -> Site | None:
        """The line where the later run went another way: the last before `moment`, or else the first."""
        found = []
        for place, turns in later._turns.items():
            pairs = zip(self._turns.get(place, ()), turns, strict=False)
            when = next((other[1] for one, other in pairs if one[0] != other[0]), None)
            if when is not None and counts(self._atlas.sites[place]):
                found.append((when > moment, abs(when - moment), place))
        return self._atlas.sites[min(found)[2]] if found else None

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        known = self._atlas.codes.get(id(frame.f_code))
        if known is None:
            known = self._meet(frame)
        if known[0].co_name in NOTABLE:
            self._called(frame)
        if known[1]:
            if not self.log:
                self._begun()
            self._poll()
            return self._on_line
        return None

    def _meet(self, frame: FrameType) -> tuple[CodeType, bool]:
        code = frame.f_code
        author = author_of_file(code.co_filename)
        if author == "user":
            self._atlas.user_names |= names_in(code)
        known = self._atlas.codes[id(code)] = code, author == "user"
        return known

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event not in ("line", "return") or not frame.f_lineno:
            return self._on_line
        self._poll()
        if (previous := self._current.pop(id(frame), None)) is not None:
            self._turns[previous.place].append((frame.f_lineno if event == "line" else 0, len(self.log)))
        if event == "line":
            self._running = self._current[id(frame)] = self._atlas.site_at(frame)
            self.log.append(self._running)
            if len(self.log) > self._limit:
                raise Abandoned
        else:
            caller = next((one for one in frames_inside(frame.f_back) if is_user(one)), None)
            self._running = caller and self._current.get(id(caller))
        return self._on_line

    def _poll(self) -> None:
        if not self._watched:
            return
        with without_function_modes():
            for variable, value in list(self._watched.items()):
                if not variable.same(variable.get(), value):
                    del self._watched[variable]
                    if self._running is not None:
                        self.writes[variable] = self._running
