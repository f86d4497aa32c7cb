"""All that is known of a run, as the object that `show --json` prints."""

from pathlib import Path
from typing import Any

import msgspec

from ..protocol import events as ev
from ..protocol.state import RunState
from .journal_reader import final_state, is_over, read_state


def current_state(folder: Path) -> RunState:
    return final_state(folder) if is_over(folder) else read_state(folder)[0]


def description(name: str, state: RunState, remote: str = "") -> dict[str, Any]:
    """What a run did not record is None."""
    origin, setup, started = state.provenance or ev.Provenance(), state.setup, state.started
    last, best = state.validations[-1] if state.validations else None, state.best_validation
    return {
        "name": name,
        "remote": remote or None,
        "status": state.status.status,
        "cause": state.status.cause or None,
        "step": state.totals.step,
        "total_steps": setup and setup.total_steps,
        "mode": state.ran_as,
        "way": state.totals.way,
        "graph_steps": state.totals.graph_steps,
        "followed_steps": state.totals.followed_steps,
        "findings": msgspec.to_builtins(state.findings),
        "loss": state.totals.latest.get("loss"),
        "steps_per_second": state.steps_per_second,
        "validation": {
            "criterion": str(state.criterion),
            "last": last and last.metrics,
            "last_step": last and last.step,
            "best": best and best.metrics,
            "best_step": best and best.step,
        },
        "host": started and started.host,
        "started": started and started.time,
        "source": started and started.source,
        "command": list(origin.command) or None,
        "directory": origin.directory or None,
        "git": msgspec.to_builtins(origin.git),
        "versions": origin.versions,
        "hardware": origin.hardware,
        **{
            field: setup and getattr(setup, field)
            for field in ("device", "device_name", "backend", "precision", "parameters", "ranks")
        },
        "config": origin.config,
    }
