"""The steps on screen, and the cursor among them."""

from dataclasses import dataclass

SINGLE_STEPS = 50  # a span at which the cursor moves one step at a time, in any terminal
_SPANS = [lead * 10**power for power in range(1, 13) for lead in (1, 3)]
_STRIDES = [lead * 10**power for power in range(18) for lead in (1, 2, 5)]


@dataclass
class Viewport:
    whole: tuple[int, int] = (1, 1)  # the first and last step that there are
    span: int | None = None  # None is all of them
    end: int | None = None  # the last step on screen; None follows the run
    cursor: int | None = None

    @property
    def shown(self) -> tuple[int, int]:
        first, last = self.whole
        if self.span is None or self.span > last - first:
            return first, last
        end = last if self.end is None else min(max(self.end, first + self.span - 1), last)
        return end - self.span + 1, end

    @property
    def size(self) -> int:
        first, last = self.shown
        return last - first + 1

    @property
    def stride(self) -> int:
        """Steps that the cursor moves at a time: a round number, and about a cell."""
        return max((each for each in _STRIDES if each * SINGLE_STEPS <= self.size), default=1)

    def zoom_in(self) -> None:
        self.zoom(max((span for span in _SPANS if span * 1.5 <= self.size), default=self.span))

    def zoom_out(self) -> None:
        if self.span:
            self.zoom(next((span for span in _SPANS if self.span < span < self.whole[1]), None))

    def zoom(self, span: int | None) -> None:
        """About the cursor; without one, about the middle, or on the latest steps while following."""
        middle = self.cursor or (sum(self.shown) // 2 if self.end else None)
        self.span, self.end = span, middle + span // 2 if middle and span else None

    def pan(self, screens: float) -> None:
        before = self.shown[1]
        self.end = max(before + round(screens * self.size), 1)
        self.end = self.shown[1]
        if self.cursor:
            self.cursor += self.end - before

    def move(self, strides: int) -> None:
        """The first move brings the cursor out, at the edge that it leaves from."""
        if self.cursor is None:
            self.go_to(self.shown[strides < 0])
        else:
            mark = self.cursor // self.stride if strides > 0 else -(-self.cursor // self.stride)
            self.go_to((mark + strides) * self.stride)

    def go_to(self, step: int) -> None:
        first, last = self.shown
        self.cursor = min(max(step, self.whole[0]), self.whole[1])
        self.end = last if self.span else None
        if not first <= self.cursor <= last:
            self.zoom(self.span)

    def follow(self) -> None:
        self.end = self.cursor = None
