"""Whether `--resume --name X` may write to X."""

import re
import shlex
from pathlib import Path

from ...core.runs.errors import BadRequest
from ...core.runs.folder import all_folders
from ...core.runs.journal_reader import read_state
from ...core.runs.summary import read_summary


def refuse_anothers_run(name: str, config: Path, identity: str) -> None:
    """A resume voids the steps after the checkpoint, which is right only if the same config redoes them."""
    folder = next((each for each in all_folders() if each.name == name), None)
    if folder is None or (theirs := read_summary(folder).identity) == identity:
        return
    state, _ = read_state(folder)
    if state.started is None:
        return
    source, steps, saved = state.started.source, int(state.totals.step), _newest_checkpoint(folder)
    same_file = Path(source).name == config.name
    ways_out = f"Choose another --name, or delete it first: cgtop rm {shlex.quote(name)}"
    if not theirs and not same_file:
        raise BadRequest(
            f"`{name}` was recorded by `watch` or GraphCallback in {source or 'a script'}, and no config can "
            f"resume it. {ways_out}"
        )
    # A run that broke is often started again with the override that mends it.
    broke = not state.ended or state.status.status == "failed"
    if steps > saved and not (same_file and (saved or broke)):
        origin = f"{source} in another folder or with other overrides" if same_file else source
        raise BadRequest(
            f"`{name}` is a run of {origin}, and resuming it so would discard its steps {saved + 1:,} to "
            f"{steps:,}, which no checkpoint holds. Resume it as it was started. Otherwise: {ways_out}"
        )


def _newest_checkpoint(folder: Path) -> int:
    found = (re.fullmatch(r"step-(\d+)(\.pt)?", each.name) for each in folder.glob("checkpoints/*"))
    return max((int(each[1]) for each in found if each), default=0)
