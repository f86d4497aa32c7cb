"""`cgtop check SCRIPT` and `cgtop bench SCRIPT`, which run its first steps."""

import json
import math
import runpy

import pytest
from in_process_script import under_cgtop
from run_helpers import invoke
from user_scripts import TRAINER, printed, summary, trainer, write

from cgtop.core.bench.script import ScriptReport, ScriptRow
from cgtop.core.launch.script.plain import PlainCounter
from cgtop.core.launch.script.target import Script
from cgtop.tui.cli import script_bench

slow = pytest.mark.slow

READS = """
def noisy():
    x = torch.randn(16, 4)
    out = model(x)
    spread = out.std().item()
    optimizer.zero_grad()
    (out - spread).square().mean().backward()
    optimizer.step()

try:
    while True:
        noisy()
        print("a step")
finally:
    print("cleaned up")
"""


def test_check_names_the_line_and_stops_an_endless_script(shell):
    result = shell.run("check", "--json", "--steps", "30", trainer(shell, READS))
    found = json.loads(result.stdout)
    line = (TRAINER + READS).splitlines().index("    spread = out.std().item()") + 1
    assert [(each["code"], each["line"]) for each in found["findings"]] == [("host-read", line)]
    assert (result.returncode, found["steps"]) == (0, 30) and found["graph_steps"] >= 20
    assert "side effects" in result.stderr and "cleaned up" in result.stderr
    assert result.stderr.count("a step") == 29 and not invoke("ls", "--json").stdout


@slow
def test_check_stops_a_script_that_catches_everything(shell):
    result = shell.run("check", trainer(shell, "while True:\n    try: step()\n    except: pass"))
    assert result.returncode == 0 and "steps ran as graphs" in result.stdout
    shell.assert_no_process_left()


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("source", "said"), [("print(1)", "before its first step"), ("\n1 / 0", "train.py:2: ZeroDivisionError")]
)
def test_a_script_that_does_not_train_is_an_error(shell, command, source, said):
    result = shell.run(command, write(shell, source))
    assert (result.returncode, result.stdout) == (1, "") and said in result.stderr


LOOPS = {
    "one update": "for _ in range(12): step()",
    "no optimizer steps": "for _ in range(300): model(torch.randn(3, 4)).sum().backward()",
    "accumulation and overflow": """
scaler = torch.amp.GradScaler("cpu")
for n in range(12):
    for _ in range(3):
        scaler.scale(model(torch.randn(3, 4)).square().mean() / 3).backward()
    model[0].bias.grad /= n % 4
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
""",
    "two optimizers": """
other = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    step()
    model(torch.randn(3, 4)).sum().backward()
    other.step()
""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_plain_run_counts_steps_and_losses_as_a_run_does(tmp_path, monkeypatch, loop):
    monkeypatch.setattr("cgtop.core.launch.script.plain._OWN_WAYS_IN", [])  # other tests import them
    (path := tmp_path / "train.py").write_text(TRAINER + LOOPS[loop])
    counts, row = [], ScriptRow("cgtop", "cgtop")
    counter = PlainCounter(counts.append)
    try:
        scope = runpy.run_path(str(path))
    finally:
        losses = counter.finish()
    for event in under_cgtop(path).events:
        row.hear(event)
    assert losses == list(row.losses.values()) and counts[-1] == len(losses) == (
        12 if "12" in LOOPS[loop] else 300
    )
    assert scope["losses"] in ([], losses)


def row(name, seconds, losses, card="A GPU"):
    steps = range(1, len(losses) + 1)
    times = {n: n * seconds + 5 * (n > 2) * (name == "cgtop") for n in steps}
    return ScriptRow(
        name, name, card, "2", False, times, dict(zip(steps, losses, strict=True)), set(steps[3:])
    )


@pytest.mark.parametrize(
    ("ours", "again", "card", "verdict", "said"),
    [
        ([1.0] * 99 + [math.nan], None, "CPU", True, "exactly"),
        ([1.001] * 50 + [9.0] * 50, None, "A GPU", True, "4.0x as fast"),
        ([1.001] * 99 + [math.nan], 1.0, "CPU", False, "differ from plain's"),
        ([1.5] * 100, 1.0, "A GPU", False, "differ from plain's"),
        ([1.5] * 100, 0.7, "A GPU", None, "two plain runs are"),
    ],
)
def test_the_report(ours, again, card, verdict, said):
    plain = row("eager", 0.004, [1.0] * 99 + [math.nan], card)
    second = again and row("eager", 0.004, [again] * 99 + [math.nan], card)
    report = ScriptReport(plain, row("cgtop", 0.001, ours, card), second)
    found = script_bench.to_json(Script("train.py"), report)
    assert found["losses_agree"] is verdict and json.dumps(found, allow_nan=False)
    assert found["rows"][1]["speedup_over_eager"] == (None if verdict is False else pytest.approx(4))
    assert said in "\n".join(script_bench.to_lines(Script("train.py"), report))


@slow
def test_bench_seeds_a_script_and_compares_it_with_plain(shell):
    write(
        shell, TRAINER.replace("torch.manual_seed(0)", "") + "while True: step(); open('log', 'a').write('.')"
    )
    result = shell.run("bench", "--json", "--steps", "40", "train.py")
    found = json.loads(result.stdout)
    plain, ours = found["rows"]
    assert (result.returncode, found["losses_agree"], ours["loss_difference"]) == (0, True, 0)
    assert ours["replayed"] >= 0.8
    assert plain["us_per_step"] > 0 and "side effects" in result.stderr
    assert len((shell.folder / "log").read_text()) == 2 * 39


@slow
@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        ("torch.manual_seed(os.getpid())", 0, "two plain runs are"),
        ("torch.manual_seed('cgtop.core.script.training' in sys.modules)", 1, "differ from plain's"),
        ("from cgtop.core import graphed; step = graphed(step)", 0, "its eager mode stands for plain"),
    ],
)
def test_bench_says_why_it_has_no_plain_answer(shell, change, status, said):
    result = shell.run("bench", trainer(shell, f"{change}\nfor _ in range(20): step()"))
    assert result.returncode == status and said in result.stdout, result.stdout + result.stderr


FIT = """
import lightning

class Module(lightning.LightningModule):
    def configure_optimizers(self):
        return optimizer

    def training_step(self, batch, batch_idx):
        loss = self.model(batch).square().mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.manual_backward(self.model(-batch).abs().mean())
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

module = Module()
module.model, module.automatic_optimization = model, sys.argv[1] == "automatic"
every = 3 if module.automatic_optimization else 1
trainer = lightning.Trainer(accumulate_grad_batches=every, logger=False, enable_checkpointing=False)
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(40, 4), 4))
"""


@slow
@pytest.mark.parametrize("kind", ["automatic", "manual"])
def test_bench_on_lightning_with_accumulation(shell, kind):
    pytest.importorskip("lightning")
    result = shell.run("bench", "--json", "--steps", "42", trainer(shell, FIT), kind)
    found = json.loads(result.stdout)
    assert (found["losses_agree"], found["steps"]) == (True, 42) and found["rows"][1]["replayed"] > 0.5


@slow
def test_the_demo_is_replayed_and_learns(shell):
    result = shell.run("demo", "script", "steps=100", "--json")
    losses = [float(line.split()[3].rstrip(",")) for line in printed(result)[:-1]]
    assert summary(result)["graph_steps"] >= 80 and losses[-1] < 0.75 * losses[0]
