"""The manual's snippets, taken from its pages and run as a reader would. The findings have their own test."""

import csv
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from own_loops import state_of
from run_helpers import invoke

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    (tmp_path / "demo_configs").symlink_to(ROOT / "demo_configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def snippets(page, language):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def python(page):
    (source,) = snippets(page, "python")
    Path("script.py").write_text(source)
    runpy.run_path("script.py", run_name="__main__")


def shell(script, **environ):
    result = subprocess.run(["bash", "-ec", script], env=os.environ | environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_cond(capsys):
    python("cond")
    assert capsys.readouterr().out == f"{torch.tensor([1.5, 20.0])}\n"


def test_the_engine_as_a_library(capsys):
    python("engine")
    assert re.fullmatch(r"(captured after step \d+\n)+(stopped|finished)\n", capsys.readouterr().out)


@pytest.mark.parametrize(("page", "steps"), [("own-loop", 1000), ("lightning", 200)])
def test_a_script_is_replayed(page, steps):
    python(page)
    totals = state_of("my-run").totals
    assert totals.step == steps
    assert totals.graph_steps >= steps - 4


def test_the_config_and_its_variations():
    whole, *parts = snippets("config", "yaml")
    for part in ["", *parts]:
        key = part.partition(":")[0]
        Path("model.yaml").write_text(re.sub(rf"(?m)^{key}:.*\n( .*\n)*", "", whole) + part)
        result = invoke("check", "model.yaml")
        assert (result.exit_code, "Replay equals eager" in result.stdout) == (0, True), result.output


def test_overrides():
    shell(*snippets("config", "sh"))
    totals = state_of("linear").totals
    assert (totals.step, totals.latest["lr"]) == (500, pytest.approx(0.05))


@pytest.mark.slow
def test_copy_train_export_and_complete():
    pytest.importorskip("tensorboard")
    assert "cgtop" in shell("".join(snippets("commands", "sh")) + "complete -p").splitlines()[-1]
    with open("first.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 2001))
    assert list(Path("board/first").glob("events.*"))
    torch.nn.Linear(16, 4).load_state_dict(torch.load("first.pt"))


@pytest.mark.slow
def test_running_checking_and_timing_a_script():
    assert "agree with plain's exactly" in shell(*snippets("scripts", "sh"), CUDA_VISIBLE_DEVICES="")
    assert state_of("sorter").totals.graph_steps >= 80


@pytest.mark.slow
def test_the_slurm_script_goes_on_where_it_ended(tmp_path):
    (script,) = (each for each in snippets("runs", "sh") if "#SBATCH" in each)
    config = (ROOT / "demo_configs" / "linear.yaml").read_text()
    for steps in (20, 30):
        Path("linear.yaml").write_text(re.sub(r"(?m)^steps:.*", f"steps: {steps}", config))
        shell(script, HOME=str(tmp_path))
    totals = state_of(str(tmp_path / "cgtop-runs" / "runs" / "linear")).totals
    assert (totals.step, totals.graph_steps) == (30, 30 - 2 * 3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
