"""`show`, `compare`, and the columns, order and filter of `ls`."""

import json
import re
import shutil
import subprocess
import sys

import made_up_runs as runs
import pytest
from paths import TESTS
from run_helpers import invoke, strict_json

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.settings import differing_settings, labels
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.listing import Lister
from cgtop.core.runs.sifting import ORDERS
from cgtop.tui.printing.descriptions import several_runs


def table(text):
    return {cells[0]: cells[1:] for row in text.splitlines() if (cells := re.split(" {2,}", row.strip()))}


def listed(*options):
    return [run["name"] for run in strict_json(invoke("ls", "--json", *options).stdout)]


def test_compare_shows_what_differs_and_who_won():
    runs.sweep()
    result = invoke("compare", "m", "m-2", "m-3")
    rows = table(result.stdout)
    assert rows["optimizer.init_args.lr"] == ["0.1", "0.01", "3e-5"] and rows["seed"] == ["0", "0", "1"]
    assert rows["last val/loss"] == ["0.4", "0.6", "nan"] and rows["best val/loss"] == ["0.4", "0.2", "0.7"]
    assert rows["at step"] == ["30", "20", "20"] and rows["steps/s"] == ["1000", "500", "2000"]
    assert "model.class_path" not in rows and "Lowest val/loss: m-2" in rows
    objects = strict_json(invoke("compare", "m", "m-3", "--json").stdout)
    assert objects == [json.loads(invoke("show", name, "--json").stdout) for name in ("m", "m-3")]
    assert objects[1]["validation"]["last"] == {"loss": "nan"}
    narrow = several_runs(objects[:1] * 9, 60)
    assert max(map(len, narrow)) <= 60 and " ".join(narrow).count("finished") == 9


def test_best_follows_checkpoint_best():
    for name, accuracies in (("a", [0.5, 0.7, 0.6]), ("b", [0.9, 0.1, 0.2])):
        runs.finished(
            name, runs.config(checkpoint={"best": "max:accuracy"}), [3, 2, 1], accuracies=accuracies
        )
    validation = json.loads(invoke("show", "a", "--json").stdout)["validation"]
    assert (validation["best"], validation["best_step"]) == ({"loss": 2, "accuracy": 0.7}, 20)
    assert (listed("--sort", "best"), listed("--sort", "last")) == (["b", "a"], ["a", "b"])
    assert "Highest val/accuracy: b" in invoke("compare", "a", "b").stdout


def test_the_best_validation_outlasts_thinning_but_not_a_rewind():
    state = RunState()
    for step in range(1, 10_001):
        state.apply(ev.Validated(step, {"loss": 0.0 if step == 2 else 1 + step}))
    assert len(state.validations) < 5000 and state.best_validation.step == 2
    state.apply(ev.Rewound(1))
    assert state.best_validation.step == 1


def test_ls_sorts_and_filters():
    runs.sweep()
    runs.finished("other", {"width": 8}, source="other.py")
    assert listed() == ["other", "m-3", "m-2", "m"]
    assert listed("--sort", "best") == ["m-2", "m", "m-3", "other"]
    assert listed("--sort", "best", "--reverse") == ["m-3", "m", "m-2", "other"]
    assert listed("--sort", "last")[:2] == ["m", "m-2"] and listed("--sort", "speed")[0] == "m-3"
    assert all(len(listed("--sort", order)) == 4 for order in ORDERS)
    for words, names in {
        "lr=1e-2": ["m-2"],
        "optimizer.lr=0.1 FINISHED": ["m"],
        "model=mlp seed=0": ["m-2", "m"],
        "width=": ["other"],
        "-3": ["m-3"],
        "r=0.1": [],
    }.items():
        assert listed(f"--filter={words}") == names, words
    rows = table(invoke("ls").stdout)
    assert rows["NAME"][:6] == ["STATUS", "STEP", "MODE", "LOSS", "HOST", "UPDATED"]
    assert rows["m-2"][6:] == ["0.6", "0.2", "500", "lr=0.01 seed=0"] and rows["other"][-1] == "-"
    assert "None of 4 runs" in invoke("ls", "--filter", "nothing").stdout


def test_a_list_notices_every_change():
    lister, host = Lister(), runs.begin("a", runs.config(), [0.5])
    assert lister.runs()[0].best_validation == 0.5
    host.publish(ev.Validated(10, {"loss": 0.25}))
    host.close()
    assert (lister.runs()[0].status, lister.runs()[0].best_validation) == ("stopped", 0.25)
    (host.folder / "settings.json").write_text('{"source": "a", "config": [')
    assert lister.runs()[0].settings is None
    assert json.loads(invoke("show", "a", "--json").stdout)["config"] == runs.config()


def test_older_runs_show_what_they_have(cgtop_home):
    folder = runs.finished("old", None, [0.9, 0.3, 0.4])
    summary = json.loads((folder / "summary.json").read_text())
    released = ("status", "step", "mode", "total_steps", "loss", "backend", "host", "updated", "identity")
    (folder / "summary.json").write_text(json.dumps({key: summary[key] for key in released}))
    assert json.loads(invoke("ls", "--json").stdout)["best_validation"] == 0.3
    shutil.copytree(TESTS / "runs" / "journal-format-1", cgtop_home / "runs" / "first")
    shown = json.loads(invoke("show", "first", "--json").stdout)
    assert shown["step"] > 0 and [shown[key] for key in ("command", "config", "git")] == [None] * 3
    assert "not recorded" in invoke("show", "first").stdout
    runs.finished("new", runs.config(), [0.5])
    assert "No config was recorded for old, first." in invoke("compare", "new", "old", "first").stdout


def test_settings_differ_by_value():
    nan = float("nan")
    a = {"same": nan, "whole": 1, "flag": 1, "list": [1, nan], "a": {"lr": 1}, "b": {"lr": 1}, "gone": None}
    b = {
        "same": -nan,
        "whole": 1.0,
        "flag": True,
        "list": [1, -nan],
        "a": {"lr": 2},
        "b": {"lr": 3},
        "new": "x",
    }
    expected = {"flag": [1, None, True], "a.lr": [1, None, 2], "b.lr": [1, None, 3], "new": [None, None, "x"]}
    assert differing_settings([a, None, b]) == expected
    assert labels([a, None, b]) == ["flag=1 a.lr=1 b.lr=1", "", "flag=true a.lr=2 b.lr=3 new=x"]
    assert labels([{"model": {"class_path": f"nets.py:{name}"}} for name in "AB"]) == ["model=A", "model=B"]


def test_a_users_text_stays_text():
    for name in "ab":
        runs.finished(name, {"\x1b[2Jkey": f"{name}\x07\n\x1b]0;x"}, [1], source="\x1b[H.py")
    for command in (["ls"], ["show", "a"], ["compare", "a", "b"]):
        printed = invoke(*command).stdout
        assert "\\x1b[2Jkey" in printed and not re.search("[\x00-\x09\x0b-\x1f]", printed)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("compare m", "two runs"),
        ("compare m nothing", "there is no run `nothing`"),
        ("attach m m-2 --json", "cgtop compare"),
        ("ls gpu1", "ends with a colon"),
        ("ls --sort colour", "best"),
    ],
)
def test_bad_requests_are_explained(command, said):
    runs.finished("m")
    result = invoke(*command.split())
    assert (result.exit_code, result.stdout) == (2, "") and said in result.stderr


def test_none_of_it_imports_torch():
    runs.sweep()
    script = """
import sys
from cgtop.tui.cli import main
import cgtop.tui.dashboard.picker
for command in ("ls :", "show m", "compare m m-2", "logs m", "export m", "answer --about state m"):
    try:
        main(command.split())
    except SystemExit as end:
        assert not end.code
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
