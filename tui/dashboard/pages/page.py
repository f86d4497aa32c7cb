"""The keys that work on every page, and the way out."""

import math
from typing import ClassVar

from textual.app import SuspendNotSupported
from textual.binding import BindingType

from ....core.protocol.commands import Action
from ....core.protocol.findings import Finding
from ...text import number
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, YELLOW, Line, line
from ..editor import CannotEdit, editor_command, run_editor
from ..panels.findings import in_order
from ..panels.overview import overview
from ..prompt import Prompt
from ..terminal import key
from .frame import Frame, Keys

SCROLLING = (
    key("up,k", "move(-1)"),
    key("down,j", "move(1)"),
    key("pageup", "turn(-1)"),
    key("pagedown", "turn(1)"),
    key("home", "turn(-1000000)"),
    key("end", "turn(1000000)"),
)


class Page(Frame):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("m", "mode"),
        key("space", "pause"),
        key("r", "send('recapture')"),
        key("c", "send('checkpoint')"),
        key("L,shift+l", "lr"),
        key("v", "verify"),
        key("p", "profile"),
        key("e", "edit"),
        key("d", "page('findings')"),
        key("a", "page('metrics')"),
        key("i", "page('about')"),
        key("o", "page('output')"),
        key("t", "page('layers')"),
        key("u", "page('memory')"),
        key("g", "page('gauges')"),
        key("question_mark,h,f1", "page('help')"),
        *(key(str(index + 1), f"select({index})") for index in range(9)),
        key("escape", "back"),
        key("q,ctrl+c,ctrl+q", "quit"),
    ]

    def action_mode(self) -> None:
        self.controls.toggle_mode()

    def action_pause(self) -> None:
        self.controls.toggle_pause()

    def action_send(self, action: Action) -> None:
        self.controls.send(action)

    def action_lr(self) -> None:
        def accept(text: str) -> str | None:
            try:
                rate = float(text)
            except ValueError:
                rate = math.nan
            if not 0 <= rate < math.inf:
                return "a number from 0 up, such as 3e-4"
            controls.send("lr", rate)
            return None

        controls, now = self.controls, self.view.state.totals.latest.get("lr")
        if controls.can_steer():
            whose = f" for {self.view.name}" if len(self.board.views) > 1 else ""
            self.board.prompt = Prompt(
                f"New lr{whose}{'' if now is None else f' (now {number(now)})'}:", accept
            )

    def action_select(self, index: int) -> None:
        self.board.select(index)

    def action_verify(self) -> None:
        self.controls.send("verify")
        self.close()  # the verdict is a banner of the overview

    def action_profile(self) -> None:
        if not self.view.over:
            self.controls.send("profile")
        if not isinstance(self, self.pages["profile"]):
            self.action_page("profile")

    def action_page(self, name: str) -> None:
        self.close()
        if not isinstance(self, self.pages[name]):
            self.app.push_screen(self.pages[name](self.board, self.pages))

    def action_back(self) -> None:
        self.close()

    def action_quit(self) -> None:
        self.close()
        if self.view.over or self.view.link.state == "read-only" or "stop" in self.view.awaited:
            self.app.exit()
        else:
            self.app.push_screen(Quit(self.board, self.pages))

    def finding(self) -> Finding | None:
        """The one that `e` opens."""
        return next((each for each in in_order(self.view.state.findings) if each.file), None)

    def action_edit(self) -> None:
        view, finding = self.view, self.finding()
        if finding is None:
            view.say("No finding to edit.")
            return
        try:
            command = editor_command(finding, view.link.host)
            with self.app.suspend():
                problem = run_editor(command, meanwhile=self.board.receive)
        except CannotEdit as advice:
            problem = str(advice)
        except SuspendNotSupported:
            problem = f"Edit {finding.place} in another window, then press r."
        if problem:
            view.say(problem, YELLOW)
        elif not view.over:
            view.say("Press r to load the edit and recapture.")


class Quit(Frame):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("s,ctrl+c", "stop"),
        key("l,q,ctrl+q", "leave"),
        key("escape,n", "stay"),
    ]

    def keys(self) -> tuple[Keys, Keys]:
        return [], [("esc", "stay")]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        several = len(self.board.views) > 1
        if tiny:
            stop = f"stop {self.view.name if several else 'the run'}"
            return [ink.hints([("s", stop)], width), ink.hints([("l", "leave it running")])]
        choices = [
            ("s", "Stop the run", "It ends after the current step."),
            ("l", "Leave it running", "cgtop attach brings you back."),
            ("esc", "Stay", ""),
        ]
        if several:
            choices[:2] = [
                ("s", f"Stop {self.view.name}", "The other runs go on."),
                ("l", "Leave all running", "cgtop attach brings you back."),
            ]
        room = min(max(ink.length(what) for _, what, _ in choices), 28)
        rows = [
            line((key.rjust(4), ink.KEY), "  ", ink.fit((what, BOLD), room), "  ", (why, DIM))
            for key, what, why in choices
        ]
        wide = min(width, room + 46)
        dialog = ink.box([[], *rows, []], wide, title=("Quit", BOLD), edge=ink.CYAN)
        behind = [ink.dimmed(row) for row in overview(self.board, width, height)]
        return ink.overlay(ink.block(behind, width, height), dialog, (width - wide) // 2, (height - 7) // 2)

    def action_stop(self) -> None:
        self.controls.send("stop")
        self.close()

    def action_leave(self) -> None:
        self.app.exit()

    def action_stay(self) -> None:
        self.close()
