"""Findings that are Lightning's own."""

import sys

from msgspec.structs import replace

from ..protocol.findings import Finding
from ..purity.places import frames_inside, site_of

_KEPT_STATE = (
    "Lightning's hooks may read it, so the step runs eagerly. Use self.log(..., on_epoch=True), keep the "
    "value in a buffer, or return it and collect it in on_train_batch_end."
)


def refusal(message: str, fix: str) -> Finding:
    """An error at the user's line that is running now."""
    site = site_of([(frame, frame.f_lineno) for frame in frames_inside(sys._getframe(1))], {})
    return site.finding("unsupported", message, fix=fix)


def strictly(found: Finding) -> Finding:
    """Python state that stops changing is an error here: on_train_epoch_end often reads what a step kept."""
    if found.keeps_state:
        return replace(found, severity="error", code="host-state", fix=_KEPT_STATE)
    return found
