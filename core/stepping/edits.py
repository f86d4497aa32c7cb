"""Edits to the user's code under a live run: load them, try them out, take them back if they raise."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout

import torch

from ..doctor.reload import Reloaded, Reloader
from ..graphs.undo import Undo
from ..protocol.driver import Publish
from ..protocol.events import Message
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from .failure import describe_failure


class Edits:
    def __init__(self, subject: Subject, publish: Publish) -> None:
        self._subject, self._publish = subject, publish
        self._reloader = Reloader(subject)
        self.on_trial: list[Reloaded] = []

    def load(self) -> bool:
        """Whether any code changed."""
        reloaded = self._reloader.reload()
        for problem in reloaded.problems:
            self._publish(Message(problem, "warning"))
        if reloaded.changed:
            self._publish(Message(f"Loaded the edited {', '.join(reloaded.changed)}."))
            self.on_trial.append(reloaded)
        return bool(reloaded.changed)

    def try_out(self, step: Callable[[], object]) -> None:
        """Until new code is kept, run each step without effect first."""
        snapshot = Snapshot(self._subject)
        undo = Undo(self._subject.precious(snapshot.inventory))
        try:
            with torch.compiler.set_stance("force_eager"), redirect_stdout(io.StringIO()), undo:
                step()
        except Exception as error:
            cause = describe_failure(error)
            while self.on_trial:
                self.on_trial.pop().undo()
            self._publish(Message(f"The edit fails, so the run stays on the old code. {cause}", "error"))
        finally:
            undo.restore()
            snapshot.restore()

    def keep(self) -> None:
        self.on_trial = []
