"""Collects the findings of one probe, and puts each at the user's line."""

import random
import sys
from dataclasses import replace
from types import FrameType

from torch.optim.lr_scheduler import LRScheduler

from ...graphs.opaque import in_opaque
from ...protocol.codes import OUTSIDE_THE_STEP
from ...protocol.findings import Finding
from ...purity.places import Site, blamed, frames_inside, is_plumbing, is_user
from .._torch import running_node
from ..rules import Verdict, spoken
from .lines import Atlas, Lines
from .statements import only_reports

_VALIDATION = Verdict(
    "host-read",
    "checks its arguments on the host, so it cannot be captured",
    "Pass `validate_args=False`, or call torch.distributions.Distribution.set_default_validate_args(False).",
)
_CAUSAL = Verdict(
    "host-read",
    "compares its mask with a causal one on the host, so it cannot be captured",
    "Say which it is: pass `is_causal=True` or `is_causal=False` (`tgt_is_causal=` for a decoder).",
)
_SCALER = Verdict(
    "host-read",
    "reads on the host whether the gradients overflowed, so it cannot be captured",
    "Build the optimizer with `fused=True`, and keep `get_scale()` out of the step.",
)
_AVERAGE = Verdict(
    "host-read", "reads its count of batches on the host, so it cannot be captured", "Give it a `momentum`."
)
# Reads inside torch that have a cure of their own: the file, and what the user knows it as.
_INSIDE_TORCH = {
    "torch/distributions/distribution.py": ("A distribution", _VALIDATION),
    "torch/nn/modules/transformer.py": ("The transformer", _CAUSAL),
    "torch/amp/grad_scaler.py": ("GradScaler", _SCALER),
    "torch/nn/modules/batchnorm.py": ("Batch norm", _AVERAGE),
}


class FindingCollector:
    def __init__(self, atlas: Atlas, lines: Lines, older: set[int]) -> None:
        self.lines = lines
        self.older = older  # storages that existed before the step
        self.findings: dict[tuple[str, int, str], tuple[Site, Finding]] = {}
        self._atlas = atlas
        self._forward: dict[int, Site] = {}  # by autograd node

    @property
    def moment(self) -> int:
        return len(self.lines.log)

    def made_by(self, node: int, site: Site) -> None:
        self._forward.setdefault(node, site)

    def here(self) -> Site:
        """In backward, outside the user's own hooks and functions, this is the line of the forward op."""
        frame = blamed(frames_inside(sys._getframe(1)))
        node = running_node()
        if node is not None and (frame is None or not is_user(frame)):
            # Writing into a view makes its nodes just after the op.
            numbers = (number for number in range(node[1], node[1] - 4, -1) if number in self._forward)
            if (number := next(numbers, None)) is not None:
                return self._forward[number]
        return self._atlas.site_at(frame)

    def block(self, verdict: Verdict, call: str, op: str = "", site: Site | None = None) -> None:
        frames = list(frames_inside(sys._getframe(1)))
        subject = spoken(call)
        node = running_node()
        if site is None:
            frame, site = blamed(frames), self.here()
            if frame is not None and site.place == (frame.f_code.co_filename, frame.f_lineno):
                site = self._atlas.exact_site(frame)
            elif node is not None:
                if any(key[:2] == site.place for key in self.findings):
                    return  # its forward has a finding
                subject = f"The backward of this line ({node[0]})"
            inner = next((one for one in frames if not is_plumbing(one.f_code.co_filename)), None)
            if inner is not None and not is_user(inner) and node is None:
                subject, verdict = _within(
                    inner.f_code.co_filename, inner.f_code.co_qualname, subject, verdict
                )
        self.add(site, verdict.code, f"{subject} {verdict.cause}.", verdict.fix, op or call)

    def called(self, method: FrameType) -> None:
        """Notice a scheduler, and randomness that comes from the system and so cannot be probed."""
        owner, name = method.f_locals.get("self"), method.f_code.co_name
        callers = (one for one in frames_inside(method.f_back) if one.f_code.co_filename != random.__file__)
        caller = next(callers, None)
        if caller is None or not is_user(caller):
            return
        site = self._atlas.site_at(caller)
        if name == "step" and isinstance(owner, LRScheduler):
            message = "The scheduler steps on the host, which replay does not run."
            self.add(site, "frozen-hyperparameter", message, OUTSIDE_THE_STEP)
        unseeded = name == "seed" and isinstance(owner, random.Random) and method.f_locals.get("a") is None
        if (unseeded or isinstance(owner, random.SystemRandom)) and not only_reports(site):
            self.add(
                site, "host-random", "This line takes randomness from the system, and replay takes none."
            )

    def effect(self, what: str) -> None:
        frame = blamed(frames_inside(sys._getframe(1)))
        if frame is not None and is_user(frame) and not in_opaque():
            self.add(
                self._atlas.site_at(frame), "side-effect", f"This line {what}, which stops during replay."
            )

    def add(self, site: Site, code: str, message: str, fix: str = "", op: str = "") -> None:
        if (key := (*site.place, code)) not in self.findings:
            self.findings[key] = site, site.finding(code, message, fix=fix, op=op)

    def add_unrun(self, near: Site, line: int, verdict: Verdict, call: str) -> None:
        """For a line that only a GPU would reach."""
        stack = (*near.stack[:-1], type(near.stack[-1])(near.file, line, near.stack[-1].function))
        self.block(verdict, call, site=replace(near, line=line, stack=stack))


def _within(file: str, function: str, subject: str, verdict: Verdict) -> tuple[str, Verdict]:
    for ending, known in _INSIDE_TORCH.items():
        if file.endswith(ending) and verdict.code == "host-read":
            return known
    if file.endswith(("torch/functional.py", "torch/nn/functional.py")):
        return subject, verdict
    return f"{subject}, inside `{function}`,", verdict
