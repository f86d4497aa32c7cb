"""Runs under torchrun: what one of two ranks hears or suffers around a checkpoint, both must act on."""

import os
import sys
from pathlib import Path

import checkpoint_project as project
import torch
import torch.distributed as dist
from training_tools import Record

from cgtop.core.config.loader import load_config
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command


def uneven():
    yield from project.held_out(2 if dist.get_rank() == 0 else None)


def check(config):
    rank, folder = dist.get_rank(), config.parent

    def run(expect, *overrides, in_validation=()):
        os.environ["WORLD_SIZE"] = "2"  # a Trainer removes it when it is done
        record = Record({}, folder if rank == 0 else None)
        driver = launch(load_config(config, ["parallel=ddp", *overrides]), record, resume=True)
        project.VALIDATED.clear()
        project.HOOKS = {
            at: lambda action=action: driver.send(Command(action)) for at, action in in_validation
        }
        return record.run(driver, expect)

    commands = [(5, "checkpoint"), (15, "stop")] if rank else []
    stopped = run("stopped", "validate={data: checkpoint_ranks.uneven, every: 3}", in_validation=commands)
    resumed = run("finished", "steps=4", "validate={data: checkpoint_ranks.uneven, every: 3, batches: 2}")
    if rank == 0:
        (folder / "checkpoints" / "step-5.pt").mkdir()  # damaged, and moved aside by the resume
        (folder / "checkpoints" / "step-4.pt").write_bytes(b"")
    again = run("finished", "steps=4")
    if rank == 0:
        seen = {
            "saved": [each.step for each in stopped.of(ev.Checkpointed)],
            "validated": [[each.step for each in part.of(ev.Validated)][:1] for part in (stopped, resumed)],
            "rewound": again.of(ev.Rewound)[0].step,
        }
        torch.save(seen, folder / "seen.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for path in sys.argv[1:]:
        check(Path(path))
    dist.destroy_process_group()
