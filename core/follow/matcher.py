"""The recordings of a follower, and the way that a step's calls take through them."""

from collections.abc import Hashable
from typing import Any

from . import _torch
from .calls.arguments import tensors_of
from .calls.context import context_reader
from .calls.listening import UnseenListener
from .calls.matching import ALONE, MISS
from .calls.recording import RecordedCall
from .calls.rejoining import Rejoining
from .calls.stretch import Stretch
from .calls.uploads import Uploads
from .stretch_runner import StretchRunner


class Matcher:
    def __init__(
        self, stretch: Stretch, runner: StretchRunner, listener: UnseenListener, uploads: Uploads | None
    ) -> None:
        self._stretch, self._runner, self._listener, self._uploads = stretch, runner, listener, uploads
        self._context = context_reader(stretch.device)
        self._roots: dict[Hashable, RecordedCall] = {}  # by torch's settings
        self._lonely: RecordedCall | None = None  # the last call, if it ran at once
        self.openers: set[Any] = set()  # functions that a recording begins with
        self.rejoining = Rejoining()

    def forget(self) -> None:
        self._roots, self._lonely, self.rejoining = {}, None, Rejoining()
        self.start()

    def start(self) -> RecordedCall:
        """While nothing is pending."""
        stretch = self._stretch
        settings = self._runner.settings = _torch.kernel_settings()
        root = self._roots.get(settings) or self._roots.setdefault(settings, RecordedCall())
        stretch.call = stretch.root = root
        stretch.clears = 0
        return root

    def match(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The call's result, or MISS."""
        stretch = self._stretch
        if not (call := stretch.call).depth:
            if self._lonely is not None:
                children, self._lonely = self._lonely.children.get(func), None
                if children:
                    return self._run_alone(children[0], args, kwargs)
            if func not in self.openers:
                return MISS
            call = self.start()
        if (children := call.children.get(func)) is None or stretch.real:
            if func not in call.ends_before or stretch.real or stretch.views is not None:
                return MISS
            self._runner.cut()
            return self.match(func, args, kwargs)
        context = self._context()
        for child in children:
            result = child.test(args, kwargs, stretch, context)
            if result is not MISS:
                if result is ALONE:
                    return self._run_alone(child, args, kwargs)
                if child.unseen_next is not None:
                    self._runner.split(*child.unseen_next)
                elif child.listens:
                    child.listens -= 1
                    self._listener.start()
                return result
        return MISS

    def _run_alone(self, call: RecordedCall, args: Any, kwargs: Any) -> Any:
        """With nothing pending that is right for any call, so those after the first need no test."""
        self._stretch.disturbed, self._lonely = True, call if call.children else None
        if self._uploads:
            self._uploads.before_use()
        self._runner.count_eager(tensors_of(args, kwargs), call.ops)
        if not call.writes:
            self._runner.early.passed(())
        return call.func(*args, **kwargs) if kwargs else call.func(*args)
