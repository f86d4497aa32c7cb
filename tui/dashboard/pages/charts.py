"""The pages that show charts, and the keys that read them."""

import re
from decimal import Decimal
from typing import ClassVar

from textual.binding import BindingType

from ...text import count, counted, one_line
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, Line, line
from ..panels import charts, metrics
from ..panels.overview import glance, overview
from ..prompt import Prompt
from ..reading.values import Metric
from ..reading.viewport import SINGLE_STEPS
from ..terminal import key
from .frame import Keys
from .page import Page

_STEP = re.compile(r"(\d{1,15}(?:\.\d+)?(?:e\d{1,2})?) ?([km]?)")


class ChartPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("left", "cursor(-1)"),
        key("right", "cursor(1)"),
        key("shift+left", "cursor(-10)"),
        key("shift+right", "cursor(10)"),
        key("left_square_bracket", "pan(-0.5)"),
        key("right_square_bracket", "pan(0.5)"),
        key("home", "start"),
        key("end", "follow"),
        key("colon", "go_to"),
        key("plus,equals_sign", "zoom_in"),
        key("minus,underscore", "zoom_out"),
        key("z", "single_steps"),
        key("0", "whole_run"),
        key("n", "jump(True)"),
        key("N,shift+n", "jump(False)"),
        key("f", "target"),
        key("l", "log_axis"),
        key("s", "smoothing"),
        key("x", "time_axis"),
    ]

    def cursor_keys(self) -> Keys:
        find = [("n", f"next {self.board.target}"), ("f", "find other")]
        return [("←→", "move"), ("+-", "zoom"), *find, ("z", "single steps"), ("[]", "pan"), (":", "go to")]

    def action_cursor(self, strides: int) -> None:
        self.board.viewport.move(strides)

    def action_pan(self, screens: float) -> None:
        if self.board.viewport.span:
            self.board.viewport.pan(screens)
        else:
            self.view.hint("The whole run is shown. Press + to zoom in.")

    def action_start(self) -> None:
        self.board.viewport.go_to(1)

    def action_follow(self) -> None:
        self.board.viewport.follow()

    def action_go_to(self) -> None:
        viewport = self.board.viewport

        def accept(text: str) -> str | None:
            if not (typed := _STEP.fullmatch(re.sub("[,_]", "", text.lower()))):
                return "a step, such as 1500 or 2.5M"
            step = int(Decimal(typed[1]) * {"": 1, "k": 10**3, "m": 10**6}[typed[2]])
            if step > viewport.whole[1]:
                return f"the last step is {count(viewport.whole[1])}"
            viewport.go_to(step)
            return None

        self.board.prompt = Prompt("Go to step:", accept)

    def action_zoom_in(self) -> None:
        self.board.viewport.zoom_in()

    def action_zoom_out(self) -> None:
        self.board.viewport.zoom_out()

    def action_single_steps(self) -> None:
        viewport = self.board.viewport
        viewport.go_to(viewport.cursor or viewport.shown[1])
        viewport.zoom(SINGLE_STEPS)

    def action_whole_run(self) -> None:
        self.board.viewport.zoom(None)

    def action_jump(self, forward: bool) -> None:
        self.board.jump(forward)

    def action_target(self) -> None:
        self.board.next_target()
        self.view.hint(f"n goes to the next {self.board.target}, and N to the one before.")

    def action_log_axis(self) -> None:
        board = self.board
        board.log_axes[board.metric] = not charts.is_log(board, board.metric)

    def action_smoothing(self) -> None:
        self.board.next_smoothing()

    def action_time_axis(self) -> None:
        self.board.by_time = not self.board.by_time


class Overview(ChartPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("tab", "metric(1)"),
        key("shift+tab", "metric(-1)"),
        key("up,k", "next_run(-1)"),
        key("down,j", "next_run(1)"),
        key("enter", "alone"),
        key("slash", "filter"),
    ]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return (glance if tiny else overview)(self.board, width, height)

    def keys(self) -> tuple[Keys, Keys]:
        board, view = self.board, self.view
        if board.viewport.cursor:
            return self.cursor_keys(), [("esc", "no cursor"), ("?", "help"), ("q", "quit")]
        pause = "resume" if view.state.status.status == "paused" else "pause"
        passive = view.over or view.link.state == "read-only"
        steer = [] if passive else [("m", "mode"), ("r", "recapture"), ("space", pause)]
        runs = (
            [("↑↓", "run"), ("enter", "compare" if board.alone else "alone")] if len(board.views) > 1 else []
        )
        chart = (
            [("←→", "cursor"), ("d", "findings")] if board.alone else [("←→", "cursor"), ("tab", "metric")]
        )
        rest = [("+-", "zoom"), ("a", "metrics"), ("i", "info"), ("o", "output"), ("t", "layers")]
        rest += [("p", "profile"), ("u", "memory")]
        first = [*runs, *chart, *steer] if runs else [*steer, *chart]
        return [*first, *rest], [("?", "help"), ("q", "quit")]

    def action_metric(self, by: int) -> None:
        self.board.next_metric(by)

    def action_next_run(self, by: int) -> None:
        self.board.select((self.board.selected + by) % len(self.board.views))

    def action_alone(self) -> None:
        self.board.alone = not self.board.alone or len(self.board.views) == 1

    def action_back(self) -> None:
        if self.board.viewport.cursor:
            self.board.viewport.cursor = None
        else:
            self.board.alone = len(self.board.views) == 1

    def action_filter(self) -> None:
        page = MetricsPage(self.board, self.pages)
        self.app.push_screen(page)
        page.action_filter()


class MetricsPage(ChartPage):
    """Every metric. The one chosen here is the one in the large chart."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("down,j,tab", "choose(1)"),
        key("up,k,shift+tab", "choose(-1)"),
        key("pagedown", "turn(1)"),
        key("pageup", "turn(-1)"),
        key("slash", "filter"),
        key("enter", "enlarge"),
        key("q", "back"),
    ]
    _wanted = ""
    _page = range(1)
    _chosen: Metric | None = None

    def keys(self) -> tuple[Keys, Keys]:
        keys = [("/", "filter"), ("↑↓", "choose"), ("enter", "enlarge"), ("←→", "cursor"), ("+-", "zoom")]
        return [*keys, ("pgup/dn", "page"), ("s", "smoothing")], [("esc", "back")]

    def _listed(self) -> tuple[list[Metric], list[Metric]]:
        charted, flat = charts.by_interest(self.board, metrics.matching(self.board.metrics, self._wanted))
        self._chosen = next(
            (each for each in (self._chosen, self.board.metric, *charted) if each in charted), None
        )
        return charted, flat

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        board, (charted, flat) = self.board, self._listed()
        constants = metrics.constants(board, flat, width, min(3, height // 5) if charted else height - 1)
        rows: list[Line] = []
        room = height - 1 - len(constants)
        if self._chosen and room >= 3 and width >= 16:
            rows, self._page = metrics.grid(board, charted, self._chosen, width, room)
        return [line(" ", self._heading(len(charted), len(flat), width - 2)), *rows, *constants]

    def _heading(self, charted: int, flat: int, width: int) -> Line:
        board, page, (first, last) = self.board, self._page, self.board.viewport.shown
        total = counted(len(board.metrics), "metric")
        found = f"{charted + flat} of {total} match `{one_line(self._wanted)}`" if self._wanted else total
        where = f"charts {page.start + 1}-{page.stop} of {charted}" if len(page) < charted else ""
        right = charts.cursor_tag(board) or line((f"steps {count(first)} to {count(last)}", DIM))
        return ink.spread(ink.joined([(found, BOLD), (where, DIM)]), right, width)

    def action_choose(self, by: int) -> None:
        charted, _ = self._listed()
        if self._chosen:
            self._chosen = charted[min(max(charted.index(self._chosen) + by, 0), len(charted) - 1)]

    def action_turn(self, by: int) -> None:
        self.action_choose(by * len(self._page))

    def action_filter(self) -> None:
        def changed(text: str) -> None:
            self._wanted = text.strip()

        self.board.prompt = Prompt("Filter:", lambda _: None, changed, self._wanted)

    def action_enlarge(self) -> None:
        self.board.metric = self._chosen or self.board.metric
        self.close()

    def action_log_axis(self) -> None:
        if self._chosen:
            self.board.log_axes[self._chosen] = not charts.is_log(self.board, self._chosen)

    def action_jump(self, forward: bool) -> None:
        self.board.metric = self._chosen or self.board.metric
        super().action_jump(forward)
