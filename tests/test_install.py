"""A wheel and a git URL, each installed offline into an environment of its own, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("core", "tui", "demo_configs")
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd):
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    found = (path for package in PACKAGES for path in (folder / package).rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files behind and would reuse stale ones."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / "source" / package, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def install(requirement, folder):
    """Gives the command. The dependencies are borrowed through a path, whose own .pth files stay unread."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    pip = (folder / "bin" / "python", "-m", "pip")
    run(*pip, "install", *OFFLINE, "--no-compile", "--ignore-installed", requirement, cwd=folder)
    assert files_in(site / "cgtop") == files_in(folder.parent / "source")
    return folder / "bin" / "cgtop"


def test_a_wheel_holds_every_file_and_trains_a_demo(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("cgtop-*-py3-none-any.whl")
    cgtop = install(wheel, tmp_path / "env")
    shutil.rmtree(source)
    project = tmp_path / "project"
    (project / "core").mkdir(parents=True)
    (project / "core" / "__init__.py").write_text("raise SystemExit('this is the user\\'s own package')")

    assert run(cgtop, "--version", cwd=project) == f"cgtop {wheel.name.split('-')[1]}\n"
    assert "optimizer" in json.loads(run(cgtop, "schema", cwd=project))["properties"]
    summary = json.loads(run(cgtop, "demo", "steps=50", "--json", cwd=project).splitlines()[-1])
    assert (summary["status"], summary["steps"], summary["graph_steps"]) == ("finished", 50, 47)
    assert str(tmp_path / "env") in run(cgtop, "logs", "linear", cwd=project).splitlines()[0]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_holds_every_file_and_completes_in_bash(source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *command, cwd=source)
    cgtop = install(f"git+{source.as_uri()}", tmp_path / "env")

    run(cgtop, "demo", "broken", "--copy", "mine", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path / "mine")) == ["broken.py", "broken.yaml"]
    typed = 'COMP_WORDS=(cgtop demo lin); COMP_CWORD=2; _cgtop_completion "$0"; echo "${COMPREPLY[@]}"'
    assert run("bash", "-c", f'eval "$("$0" completion bash)"; {typed}', cgtop, cwd=tmp_path) == "linear\n"
