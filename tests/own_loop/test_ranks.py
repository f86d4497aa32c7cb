"""`graphed` with DDP and FSDP, and the callback under DDP: two gloo ranks, or NCCL with one."""

import os
import subprocess
import sys
from pathlib import Path

from own_loops import rows_of, state_of

HERE = Path(__file__).parent


def test_ranks_match_plain_training_and_obey_at_the_same_step(device, tmp_path):
    ranks = 2 if device == "cpu" else 1
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", HERE / "ranks_script.py", device, tmp_path],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.getenv("PYTHONPATH")]))},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    for name in ("ddp", "fsdp", "lightning"):
        state = state_of(name)
        assert (state.status.status, state.setup.ranks) == ("stopped", ranks)
        if name != "lightning":
            assert {int((tmp_path / f"{name}-{rank}").read_text()) for rank in range(ranks)} == {
                state.totals.step
            }
        if (name, device) == ("fsdp", "cpu"):
            assert "FSDP" in state.mode.fallback
        else:
            modes = "".join(row["mode"][0] for row in rows_of(name))
            assert modes.count("g") >= 10, (name, state.findings, done.stderr[-3000:])
            assert (modes[15], modes[17], modes[-1]) == ("g", "e", "g"), (name, modes)
    assert state_of("one-sided").mode.fallback.startswith("rank 1: " if ranks > 1 else str(HERE))
