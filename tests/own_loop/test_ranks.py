"""`graphed` with DDP and FSDP, and the callback under DDP: two gloo ranks, or NCCL with one."""

import os
import subprocess
import sys

import pytest
from own_loops import messages_of, rows_of, state_of
from paths import HELPERS, SCRIPTS

from cgtop.core.runs.listing import list_runs


@pytest.mark.slow
def test_ranks_match_plain_training_and_obey_at_the_same_step(device, tmp_path):
    ranks = 2 if device == "cpu" else 1
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", SCRIPTS / "ranks_script.py", device, tmp_path],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, [str(HELPERS), os.getenv("PYTHONPATH")]))},
        capture_output=True,
        text=True,
        timeout=280,
    )
    names = [entry.name for entry in list_runs()]
    states = {name: state_of(name) for name in names}
    modes = {name: "".join(row["mode"][0] for row in rows_of(name)) for name in names}
    report = [done.stderr[-8000:]]
    for name, state in states.items():
        report.append(f"{name}: {state.status.status} {state.status.cause} {modes[name]} {messages_of(name)}")
        report += (f"  {each.code} {each.place} {each.op}: {each.message}" for each in state.findings)
    try:
        assert done.returncode == 0
        for name in ("ddp", "fsdp", "lightning"):
            state = states[name]
            assert (state.status.status, state.setup.ranks) == ("stopped", ranks)
            if name != "lightning":
                assert {int((tmp_path / f"{name}-{rank}").read_text()) for rank in range(ranks)} == {
                    state.totals.step
                }
            if (name, device) == ("fsdp", "cpu"):
                assert "FSDP" in state.mode.fallback
            else:
                assert modes[name].count("g") >= 10
                assert (modes[name][15], modes[name][17], modes[name][-1]) == ("g", "e", "g")
        (found,) = [each for each in states["one-sided"].findings if "`gain[0]` changed" in each.message]
        assert (found.effect, found.rank) == ("python", 1 if ranks > 1 else None)
    except AssertionError as error:
        error.add_note("\n".join(report))
        raise
