"""One line of typing, in place of the keys at the bottom."""

from collections.abc import Callable
from dataclasses import dataclass

from ..text import one_line
from .drawing import ink
from .drawing.ink import BOLD, RED, REVERSE, Line, line

_LONGEST = 200


@dataclass
class Prompt:
    question: str
    accept: Callable[[str], str | None]  # returns what is wrong with the text, if anything
    changed: Callable[[str], None] = lambda text: None
    text: str = ""
    problem: str | None = None

    def press(self, key: str, characters: str) -> bool:
        """Whether the prompt stays open."""
        if key == "enter":
            self.problem = self.accept(self.text.strip())
            return self.problem is not None
        cancelled = key in ("escape", "ctrl+c")
        if cancelled or key == "ctrl+u":
            self.text = ""
        else:
            typed = self.text + one_line(characters)
            self.text = self.text[:-1] if key == "backspace" else typed[:_LONGEST]
        self.problem = None
        self.changed(self.text)
        return not cancelled

    def draw(self, width: int) -> Line:
        question = ink.clip((self.question, BOLD), width * 2 // 3)
        typed = line(
            " ", question, " ", self.text[-max(width - ink.length(question) - 4, 1) :], (" ", REVERSE)
        )
        rest = (
            line((self.problem, RED)) if self.problem else ink.hints([("enter", "accept"), ("esc", "cancel")])
        )
        return ink.joined([typed, ink.clip(rest, width - ink.length(typed) - 3)], width, gap="  ")
