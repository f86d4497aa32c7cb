import json
from importlib.metadata import version

import pytest
from click.shell_completion import ShellComplete
from run_helpers import invoke

from cgtop.core.config.loader import load_config
from cgtop.core.runs.folder import Claim
from cgtop.tui.cli import main


def test_version_and_help():
    assert invoke("--version").stdout == f"cgtop {version('cgtop')}\n"
    overview = invoke("--help").stdout
    assert "Examples:" in overview and "relay" not in overview
    assert invoke("help").stdout == overview and invoke("help", "ls").stdout == invoke("ls", "-h").stdout
    for command in main.list_commands(None):
        assert f"\n  {command} " in overview
        assert invoke(command, "-h").stdout.startswith(f"Usage: cgtop {command}")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["atach"], "Did you mean `attach`?"),
        (["missing.yaml", "--detach"], "missing.yaml"),
        (["--headless"], "Missing argument 'CONFIG'"),
        (["attach", "\x1b[2Jx"], "no run `\\x1b[2Jx`"),
        (["attach"], "there are no runs"),
        (["ctl", "a", "lr"], "needs a finite value"),
        (["ctl", "a", "lr", "nan"], "needs a finite value"),
        (["ctl", "a", "lr", "-1"], "needs a finite value"),
        (["rm", "box:a"], "Run it on box"),
        (["ctl", "a", "pause", "3"], "takes no value"),
        (["ctl", "a", "fly"], "'fly' is not one of"),
        (["demo", "linaer"], "Did you mean `linear`?"),
        (["demo", "--detach", "--name", "../x"], "cannot name a run"),
    ],
)
def test_bad_usage_exits_2_and_says_why(arguments, said):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "") and said in result.stderr


def test_an_unwritable_home_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CGTOP_HOME", str(tmp_path / "file" / "home"))
    result = invoke("demo", "--detach")
    assert result.exit_code == 1 and "Set CGTOP_HOME" in result.stderr


def test_every_demo_is_listed_and_copies_out_whole(tmp_path):
    names = [line.split()[0] for line in invoke("demo", "--list").stdout.splitlines()]
    assert {"linear", "mlp", "gpt", "finetune"} <= set(names)
    for name in names:
        assert invoke("demo", name, "--copy", tmp_path / name).exit_code == 0
        if name != "script":
            load_config(tmp_path / name / f"{name}.yaml")
    assert "cgtop.core" not in (tmp_path / "script" / "script.py").read_text()
    assert (tmp_path / "finetune" / "finetune.py").is_file()


def test_copying_a_demo_never_replaces_an_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke("demo", "--copy").exit_code == 0
    (tmp_path / "linear.yaml").write_text("mine")
    assert invoke("demo", "--copy").exit_code == 2
    assert (tmp_path / "linear.yaml").read_text() == "mine"


def test_the_demos_name_may_follow_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke("demo", "--copy", "mlp")
    invoke("demo", "linear", "--copy", "gpt")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.yaml")) == [
        "gpt/linear.yaml",
        "mlp.yaml",
    ]


def test_weights_do_not_go_to_standard_output():
    Claim.new("a").release()
    result = invoke("export", "a", "--format", "weights", "--output", "-")
    assert result.exit_code == 2 and "Give --output a path" in result.stderr


def test_the_schema_is_json():
    assert "optimizer" in json.loads(invoke("schema").stdout)["properties"]


def test_completion_offers_commands_runs_demos_and_files():
    def offered(*words):
        items = ShellComplete(main, {}, "cgtop", "_CGTOP_COMPLETE").get_completions([*words[:-1]], words[-1])
        return [item.value if item.type == "plain" else item.type for item in items]

    Claim.new("big").release()
    assert offered("att") == ["attach"]
    assert offered("ctl", "b") == ["big"]
    assert offered("ctl", "big", "pa") == ["pause"]
    assert offered("demo", "gp") == ["gpt"]
    assert offered("my") == ["file"]
    assert offered("my.yaml", "--he") == ["--headless", "--help"]
    assert "_CGTOP_COMPLETE=zsh_complete" in invoke("completion", "zsh").stdout


def test_removing_a_run_twice_spares_its_numbered_sibling():
    for _ in range(2):
        Claim.new(None, "a.yaml").release()
    assert [invoke("rm", "a").exit_code for _ in range(2)] == [0, 2]
    assert "a-2" in invoke("ls").stdout
