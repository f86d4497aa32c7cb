"""What a run records of itself."""

import argparse
import dataclasses
import enum
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning_modules import Regressor, fit, loader
from paths import ROOT
from run_helpers import entry, invoke, strict_json, wait_for

from cgtop.core import watch
from cgtop.core.config.loader import load_config
from cgtop.core.config.resolved import resolved
from cgtop.core.lightning import GraphCallback
from cgtop.core.runs.plain_values import plain_config
from cgtop.core.runs.serving import recorder
from cgtop.core.system import git


def shown(name):
    (run,) = strict_json(invoke("show", name, "--json").stdout)
    return run


def in_git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_config_run_records_itself_however_it_starts(shell, cgtop_home):
    config = shell.scripted(steps=20)
    for arguments in (["init"], ["add", config], ["commit", "-m", "first"]):
        in_git(shell.folder, *arguments)
    commit = in_git(shell.folder, "rev-parse", "HEAD")
    shell.env["SECRET_TOKEN"] = "swordfish"
    command = [config, "optimizer.init_args.lr=3e-4", "--name", "a b", "--detach"]
    shell.run(*command)
    shell.assert_no_process_left()
    run = shown("a b")
    assert (run["command"], run["directory"]) == (["cgtop", *command], str(shell.folder))
    assert run["config"]["optimizer"] == {"class_path": "a.Optimizer", "init_args": {"lr": 3e-4}}
    assert run["config"]["graph"]["warmup"] == 3 and run["git"] == {"commit": commit, "dirty": False}
    assert (run["versions"]["torch"], run["versions"]["python"]) == (
        importlib.metadata.version("torch"),
        platform.python_version(),
    )
    assert run["hardware"]["cores"] == os.cpu_count()

    shell.scripted(steps=40)
    shell.run(*command[:-1], "--resume", "--headless")
    run = shown("a b")
    assert (run["command"][-2], run["config"]["steps"], run["git"]["dirty"]) == ("--resume", 40, True)
    assert not any(b"swordfish" in each.read_bytes() for each in cgtop_home.rglob("*") if each.is_file())


def test_several_ranks_make_one_record_and_need_no_git(shell):
    command = [shell.scripted(steps=20), "devices=2", "parallel=ddp"]
    for rank in "10":
        shell.env |= {"PATH": str(shell.folder), "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
        assert shell.run(*command).returncode == 0
    run = shown("a")
    assert (run["command"], run["config"]["devices"], run["git"]) == (["cgtop", *command], 2, None)


@pytest.mark.parametrize("path", sorted((ROOT / "demo_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_recorded_config_loads_as_itself(path, tmp_path):
    recorded = plain_config(resolved(load_config(path, ["seed=7"])))
    (tmp_path / "again.yaml").write_text(json.dumps(recorded))
    assert plain_config(resolved(load_config(tmp_path / "again.yaml"))) == recorded and recorded["seed"] == 7


def test_a_slow_git_holds_up_neither_the_start_nor_the_end(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(git, "head_commit", lambda folder: "abc")
    monkeypatch.setattr(git, "is_dirty", lambda folder: released.wait())
    monkeypatch.setattr(recorder, "_PATIENCE", 0.01)
    with watch("a") as run:
        run.log(loss=1)
        wait_for(lambda: shown("a")["git"])
    released.set()
    assert shown("a")["git"] == {"commit": "abc", "dirty": None} and entry("a").status == "finished"


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Shape:
    depth: int = 2


class Awkward:
    def __repr__(self):
        raise RuntimeError


def test_watch_records_a_copy_of_any_mapping(device):
    cases = {
        "lr": (3e-4, 3e-4),
        "path": (Path("/data/x"), "/data/x"),
        "nested": ({1: (2, {3})}, {"1": [2, [3]]}),
        "namespace": (argparse.Namespace(shape=Shape()), {"shape": {"depth": 2}}),
        "tensor": (torch.tensor([0.5, 2], device=device, requires_grad=True), [0.5, 2]),
        "large": (torch.zeros(300, 2, device=device), "<Tensor [300, 2] torch.float32>"),
        "meta": (torch.zeros(1, device="meta"), "<Tensor>"),
        "numpy": (
            [np.float32(0.5), np.int64(3), np.bool_(True), np.arange(2), np.str_("a")],
            [0.5, 3, True, [0, 1], "a"],
        ),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "class": (Shape, f"{__name__}.Shape"),
        "enum": (Colour.RED, "RED"),
        "nan": (float("nan"), "nan"),
        "huge": (2**70, str(2**70)),
        "bytes": (b"\xff", "b'\\xff'"),
        "surrogate": ("\udcff", "\\udcff"),
        "object": (object(), "<object object>"),
        "awkward": (Awkward(), "<Awkward>"),
        "env": (os.environ, "<the environment is not recorded>"),
    }
    config = {key: given for key, (given, _) in cases.items()}
    with watch("a", config=config) as run:
        config["lr"] = 1
        run.log(loss=1)
    assert shown("a")["config"] == {key: expected for key, (_, expected) in cases.items()}
    assert shown("a")["command"] == sys.orig_argv and entry("a").settings["lr"] == 3e-4


def test_a_huge_config_is_cut_and_says_so():
    config = {"vocabulary": dict.fromkeys(range(10**5), 0), "ids": list(range(10**5)), "optimizer": {"lr": 1}}
    config |= {"text": "x" * 10**7, "self": config}
    copy = plain_config(config)
    assert len(json.dumps(copy)) < 300_000 and copy["optimizer"] == {"lr": 1}
    assert copy["ids"][-1] == "… 99,900 more" and "more keys" in copy["vocabulary"]["…"]
    assert "10,000,000 characters" in copy["text"] and "nested too deeply" in copy["self"]
    assert plain_config({"text": "x" * (10**7 - 1) + "y"})["text"] != copy["text"]


def test_watch_refuses_what_is_no_mapping_before_it_makes_a_run():
    with pytest.raises(TypeError, match=r"`config` is a mapping.*not a str"), watch("a", config="a.yaml"):
        pass
    assert entry("a") is None


def test_the_callback_records_hyperparameters_optimizer_and_trainer():
    class Wide(Regressor):
        def __init__(self, width):
            super().__init__()
            pl.LightningModule.save_hyperparameters(self, {"width": width})

    fit(Wide(8), "cpu", loader(4), [GraphCallback("a")], max_steps=4)
    config = shown("a")["config"]
    assert config["model"]["init_args"] == {"width": 8} and config["model"]["class_path"].endswith(".Wide")
    assert config["optimizer"]["init_args"]["lr"] == 0.02 and config["trainer"]["max_steps"] == 4
