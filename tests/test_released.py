"""Every import, argument and command that the manual of version 0.1.0 names. This list only grows."""

import inspect
import pkgutil
import shlex

import click
import pytest
from run_helpers import invoke

from cgtop.tui.cli import main

NAMES = {
    "cgtop.core": "Engine cond graphed watch",
    "cgtop.core.lightning": "GraphCallback",
    "cgtop.core.protocol.commands": "Command",
    "cgtop.core.protocol.events": "Captured Steps",
    "cgtop.core.workloads": """BiasDropoutAdd BiasDropoutAddNorm BiasReluDropout GPT LibrarySource MLP
        NormSigmoid RandomClassification RandomRegression Targets targets_with token_cross_entropy""",
    "cgtop.demo_configs.lightning_mlp": "Classifier",
    "cgtop.tui.__main__": "main",
}
# The arguments that may be given by position, in order, and then those given by name.
CALLS = {
    "cgtop.core:Engine": ("model optimizer data", "loss steps epochs"),
    "cgtop.core:Engine.start": ("self", ""),
    "cgtop.core:Engine.events": ("self", ""),
    "cgtop.core:Engine.send": ("self command", ""),
    "cgtop.core:cond": ("pred true_fn false_fn", ""),
    "cgtop.core:graphed": ("fn optimizers", "warmup max_graphs force"),
    "cgtop.core:watch": ("name", "steps checkpoint"),
    "cgtop.core.lightning:GraphCallback": ("", "name warmup mode max_graphs force"),
}
ACTIONS = ["eager", "graph", "recapture", "pause", "resume", "checkpoint", "stop", "verify", "profile"]
COMMANDS = [
    "a.yaml steps=2000 optimizer.init_args.lr=0.05 --name first --headless",
    "a.yaml --json --resume",
    "a.yaml --detach --json",
    "attach",
    "attach first",
    "attach gpu17:",
    "attach gpu17:linear --ssh 'ssh -J login' --remote-command '~/project/.venv/bin/cgtop'",
    "bench a.yaml precision=fp32 --rows eager,compile,reduce-overhead,graph,bare --seconds 5",
    "bench a.yaml --rows cgtop,cgtop-compile,cgtop-eager --dashboard --json",
    "check a.yaml",
    *(f"completion {shell}" for shell in ("bash", "zsh", "fish")),
    *(f"ctl first {action}" for action in (*ACTIONS, "lr 0.1")),
    "ctl gpu17:first stop",
    "demo",
    "demo --list",
    "demo linear --copy",
    *(f"export first --format {kind} --output out" for kind in ("csv", "jsonl", "tensorboard", "weights")),
    "export first",
    "logs first -f",
    "ls",
    "ls --json",
    "rm first second",
    "schema",
]
DEMOS = """broken compute_bound finetune float8_fsdp fusion_dropout_add fusion_dropout_add_norm
    fusion_dropout_add_scalar fusion_norm_sigmoid fusion_relu_dropout gpt lightning linear mlp"""


@pytest.mark.parametrize("module", NAMES)
def test_names_can_be_imported(module):
    for name in NAMES[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}")), name


@pytest.mark.parametrize("name", CALLS)
def test_arguments_are_taken(name):
    by_position, by_name = map(str.split, CALLS[name])
    signature = inspect.signature(pkgutil.resolve_name(name))
    assert list(signature.bind(*by_position, **dict.fromkeys(by_name)).arguments.items())[
        : len(by_position)
    ] == [(each, each) for each in by_position]


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_are_understood(line, tmp_path, monkeypatch):
    """Up to the call of the command's function. What each then does has tests of its own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").touch()
    words, called = shlex.split(line), []
    name = "run" if words[0] == "a.yaml" else words[0]
    command = main.get_command(click.Context(main), name)
    monkeypatch.setattr(command, "callback", lambda **arguments: called.append(arguments))
    result = invoke(*words)
    assert (result.exit_code, len(called)) == (0, 1), result.output
    assert invoke(name, "--help").exit_code == 0


def test_demos_are_listed():
    assert set(DEMOS.split()) <= set(invoke("demo", "--list").output.split())
