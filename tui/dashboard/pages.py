"""The screens and their keys. The run can be steered from any page, under the same header."""

from typing import ClassVar

from textual.app import SuspendNotSupported
from textual.binding import BindingType

from ...core.protocol import events as ev
from ...core.protocol.commands import Action
from ...core.protocol.findings import Finding, errors_first
from ..text import tally
from .drawing import ink
from .drawing.ink import BOLD, DIM, YELLOW, Line, line
from .drawing.plot import Window
from .editor import CannotEdit, editor_command, run_editor
from .frame import Frame, Keys
from .panels import charts, findings, gauges, kernels, log
from .panels.help import manual
from .panels.overview import glance, overview
from .terminal import key


class Page(Frame):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("m", "mode"),
        key("space", "pause"),
        key("r", "send('recapture')"),
        key("c", "send('checkpoint')"),
        key("v", "verify"),
        key("p", "profile"),
        key("e", "edit"),
        key("d", "page('findings')"),
        key("o", "page('output')"),
        key("g", "page('gauges')"),
        key("question_mark,h,f1", "page('help')"),
        key("escape", "back"),
        key("q,ctrl+c,ctrl+q", "quit"),
    ]

    def action_mode(self) -> None:
        self.controls.toggle_mode()

    def action_pause(self) -> None:
        self.controls.toggle_pause()

    def action_send(self, action: Action) -> None:
        self.controls.send(action)

    def action_verify(self) -> None:
        self.controls.send("verify")
        self.close()  # the verdict is a banner of the overview

    def action_profile(self) -> None:
        if not self.view.over:
            self.controls.send("profile")
        if not isinstance(self, Profile):
            self.action_page("profile")

    def action_page(self, name: str) -> None:
        self.close()
        if not isinstance(self, _SHEETS[name]):
            self.app.push_screen(_SHEETS[name](self.view, self.controls))

    def action_back(self) -> None:
        self.close()

    def action_quit(self) -> None:
        self.close()
        if self.view.over or self.view.link.state == "read-only" or "stop" in self.view.awaited:
            self.app.exit()
        else:
            self.app.push_screen(Quit(self.view, self.controls))

    def finding(self) -> Finding | None:
        """The one that `e` opens."""
        return next((each for each in errors_first(self.view.state.findings) if each.file), None)

    def action_edit(self) -> None:
        view, finding = self.view, self.finding()
        if finding is None:
            view.say("No finding to edit.")
            return
        try:
            command = editor_command(finding, view.link.host)
            with self.app.suspend():
                problem = run_editor(command, meanwhile=self.controls.receive)
        except CannotEdit as advice:
            problem = str(advice)
        except SuspendNotSupported:
            problem = f"Edit {finding.place} in another window, then press r."
        if problem:
            view.say(problem, YELLOW)
        elif not view.over:
            view.say("Press r to load the edit and recapture.")


class Overview(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("tab", "metric(1)"),
        key("shift+tab", "metric(-1)"),
        key("l", "log_axis"),
        key("plus,equals_sign", "zoom_in"),
        key("minus,underscore", "zoom_out"),
        key("0", "whole_run"),
    ]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return (glance if tiny else overview)(self.view, width, height)

    def keys(self) -> tuple[Keys, Keys]:
        view = self.view
        pause = "resume" if view.state.status.status == "paused" else "pause"
        steer = [("m", "mode"), ("r", "recapture"), ("space", pause)]
        pages = [("d", "findings"), ("p", "profile"), ("o", "output")]
        chart = [("tab", "metric"), ("l", "log"), ("+-", "zoom")]
        more = [("v", "verify"), ("c", "checkpoint")]
        passive = view.over or view.link.state == "read-only"
        return pages + chart if passive else steer + pages + chart + more, [("?", "help"), ("q", "quit")]

    def action_metric(self, by: int) -> None:
        self.view.next_metric(by)

    def action_log_axis(self) -> None:
        view = self.view
        window = Window.of(view.state.history.series(), view.span)
        view.log_axes[view.metric] = not charts.is_log(view, window, view.metric)

    def action_zoom_in(self) -> None:
        self.view.zoom_in()

    def action_zoom_out(self) -> None:
        self.view.zoom_out()

    def action_whole_run(self) -> None:
        self.view.span = None


class Sheet(Page):
    """A page of text that scrolls."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "move(-1)"),
        key("down,j", "move(1)"),
        key("pageup", "turn(-1)"),
        key("pagedown", "turn(1)"),
        key("home", "turn(-1000000)"),
        key("end", "turn(1000000)"),
        key("q", "back"),
    ]
    top = 0  # the first row on screen
    _room = 1
    _last_top = 0

    def keys(self) -> tuple[Keys, Keys]:
        return [("↑↓", "scroll")], [("esc", "back")]

    def scrolled(self, title: ink.Part, rows: list[Line], width: int, height: int, tiny: bool) -> list[Line]:
        """`rows` are `width - 4` wide."""
        self._room = max(height if tiny else height - 2, 1)
        self._last_top = max(len(rows) - self._room, 0)
        self.top = min(self.top, self._last_top)
        shown = rows[self.top : self.top + self._room]
        where = f"{self.top + 1}-{self.top + len(shown)} of {len(rows)}" if self._last_top else ""
        return shown if tiny else ink.box(shown, width, height, title=title, note=(where, DIM))

    def action_move(self, by: int) -> None:
        self.scroll_rows(by)

    def action_turn(self, by: int) -> None:
        self.scroll_rows(by * max(self._room - 1, 1))

    def scroll_rows(self, by: int) -> None:
        self.top = max(min(self.top + by, self._last_top), 0)

    @property
    def at_end(self) -> bool:
        return self.top >= self._last_top


class Help(Sheet):
    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return self.scrolled(("help", BOLD), manual(width - 4), width, height, tiny)


class Gauges(Sheet):
    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        view, ranks = self.view, gauges.rank_count(self.view)
        rows = gauges.column(view, max(min(width - 4, 72), 24))
        if ranks > 1:
            rows[:0] = [gauges.rank_line(view, rank, width - 4) for rank in range(ranks)]
        return self.scrolled(("ranks and gauges" if ranks > 1 else "gauges", BOLD), rows, width, height, tiny)


class Profile(Sheet):
    def keys(self) -> tuple[Keys, Keys]:
        return [("p", "profile again"), ("m", "mode"), ("↑↓", "scroll")], [("esc", "back")]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return self.scrolled(("profile", BOLD), kernels.report(self.view, width - 4), width, height, tiny)


class OutputPage(Sheet):
    BINDINGS: ClassVar[list[BindingType]] = [key("tab", "filter")]
    _SHOWN = ("events and output", "output", "events")
    _filter = 0
    _held: list[ev.Event] | None = None  # the log as it was when the user scrolled back

    def keys(self) -> tuple[Keys, Keys]:
        return [("↑↓", "scroll"), ("end", "follow"), ("tab", "output or events only")], [("esc", "back")]

    def action_filter(self) -> None:
        self._filter, self._held = (self._filter + 1) % len(self._SHOWN), None

    def scroll_rows(self, by: int) -> None:
        super().scroll_rows(by)
        self._held = None if self.at_end else self._held or list(self.view.state.log)

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        shown = self._SHOWN[self._filter]
        events = self._held or self.view.state.log
        kept = (each for each in events if ("output" if isinstance(each, ev.Output) else "events") in shown)
        rows = log.whole(self.view, kept, width - 4) or [line(("Nothing yet.", DIM))]
        if self._held is None:
            self.top = len(rows)
        return self.scrolled((shown, BOLD), rows, width, height, tiny)


class FindingsPage(Sheet):
    _selected = 0

    def keys(self) -> tuple[Keys, Keys]:
        keys = [("↑↓", "select"), ("e", "edit"), ("r", "reload and recapture"), ("pgup/dn", "scroll")]
        return [*keys, ("v", "verify")], [("esc", "back")]

    def finding(self) -> Finding | None:
        found = errors_first(self.view.state.findings)
        self._selected = max(min(self._selected, len(found) - 1), 0)
        return found[self._selected] if found else None

    def action_move(self, by: int) -> None:
        if len(self.view.state.findings) == 1:
            self.scroll_rows(by)
        else:
            self._selected, self.top = self._selected + by, 0

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        state, chosen = self.view.state, self.finding()
        if chosen is None:
            text = "The doctor has found nothing" + (" in the way of replay." if state.graph else " so far.")
            return self.scrolled(("findings", BOLD), ink.wrap(text, width - 4), width, height, tiny)
        listed = findings.listing(errors_first(state.findings), self._selected, width - 4, height // 4 or 1)
        title = ink.joined([("findings", BOLD), tally(state.findings)])
        note = (f"{self._selected + 1} of {len(state.findings)}", DIM)
        top = listed if tiny else ink.box(listed, width, title=title, note=note)
        room, folder = height - len(top), self.view.folder
        detail = findings.detail(chosen, folder, width - 4, context=max((room - 12) // 2, 2))
        return [*top, *self.scrolled(findings.title(chosen, folder), detail, width, room, tiny)]


class Quit(Frame):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("s,ctrl+c", "stop"),
        key("l,q,ctrl+q", "leave"),
        key("escape,n", "stay"),
    ]

    def keys(self) -> tuple[Keys, Keys]:
        return [], [("esc", "stay")]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        if tiny:
            return [ink.hints([("s", "stop the run")]), ink.hints([("l", "leave it running")])]
        choices = [
            ("s", "Stop the run", "It ends after the current step."),
            ("l", "Leave it running", "cgtop attach brings you back."),
            ("esc", "Stay", ""),
        ]
        rows = [
            line((key.rjust(4), ink.KEY), "  ", (what.ljust(18), BOLD), (why, DIM))
            for key, what, why in choices
        ]
        wide = min(width, 62)
        dialog = ink.box([[], *rows, []], wide, title=("Quit", BOLD), edge=ink.CYAN)
        behind = [ink.dimmed(row) for row in overview(self.view, width, height)]
        return ink.overlay(ink.block(behind, width, height), dialog, (width - wide) // 2, (height - 7) // 2)

    def action_stop(self) -> None:
        self.controls.send("stop")
        self.close()

    def action_leave(self) -> None:
        self.app.exit()

    def action_stay(self) -> None:
        self.close()


_SHEETS: dict[str, type[Sheet]] = {
    "findings": FindingsPage,
    "output": OutputPage,
    "profile": Profile,
    "gauges": Gauges,
    "help": Help,
}
