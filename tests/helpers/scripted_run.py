"""Made-up runs for the dashboard's tests: a Feed, a clock, and the events to fill it with."""

import tempfile
from pathlib import Path

import numpy as np

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.findings import Finding, StackFrame
from cgtop.core.protocol.frames import PREAMBLE, encode
from cgtop.core.runs.feed import Link
from cgtop.core.runs.folder import JOURNAL
from cgtop.core.runs.journal_search import JournalSearch

START = 1_800_000_000.0
GB = 2**30
WARMUP, EAGER, GRAPH = ev.StepMode


class Script:
    """A Feed that hands over what was `add`ed, keeps what was sent, and owns the clock."""

    def __init__(self, link=None):
        self.link = link or Link("live")
        self.now = START
        self.step = 0
        self.sent = []
        self.values = []
        self.journal = []
        self._events = []

    def clock(self):
        return self.now

    def poll(self):
        events, self._events = self._events, []
        return events

    def send(self, command):
        delivered = self.link.state in ("live", "stale")
        if delivered:
            self.sent.append(command.action)
            self.values.append(command.value)
        return delivered

    def ask(self, query):
        """Answered from a real journal of all that was added."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, JOURNAL).write_bytes(PREAMBLE + b"".join(map(encode, self.journal)))
            self._events.append(answered(JournalSearch(Path(folder)), query))

    def close(self):
        pass

    def add(self, kind, *args, after=0.0, **fields):
        self.now += after
        self._events.append(kind(*args, time=self.now, **fields))
        self.journal.append(self._events[-1])
        return self

    def steps(self, mode=GRAPH, after=0.0, followed=False, **columns):
        rows = np.column_stack(np.broadcast_arrays(*columns.values())).astype("<f4")
        modes, flags = bytes([mode]) * len(rows), b"\1" * len(rows) * followed
        self.add(ev.Steps, self.step + 1, tuple(columns), rows.tobytes(), modes, flags, after=after)
        self.step += len(rows)
        return self

    def train(self, steps, mode=GRAPH, followed=False, **extra):
        """Steps of a falling, noisy loss with a skip every 211, and their timing."""
        n = np.arange(self.step + 1, self.step + steps + 1)
        noise = (n * 2654435761 % 1009) / 1009
        wall = 34e-6 if mode == GRAPH else 1370e-6
        self.steps(
            mode,
            after=steps * wall,
            followed=followed,
            loss=(0.01 + 1.2 / (1 + n / 900) ** 2) * (0.75 + noise / 2),
            loss_scale=2.0 ** (np.minimum(8 + n // 1000, 17) - (n % 211 < 30)),
            lr=0.1 * 0.99999**n,
            skipped=n % 211 == 0,
            **{name: make(n, noise) for name, make in extra.items()},
        )
        if mode != WARMUP:
            self.add(ev.Timing, self.step, mode.name.lower(), wall, wall * 0.9, 1e-6, wall * 0.06)
        return self


def answered(search, query):
    work = search.answer(query)
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value


def h100(index=0, **fields):
    readings = {"utilization": 96.0, "memory_used": int(1.2 * GB), "memory_total": 80 * GB}
    readings |= {"temperature": 41.0, "power": 212.0, "power_limit": 700.0}
    return ev.Gpu(index, name="NVIDIA H100 80GB HBM3", **readings | fields)


def starting(name="linear", link=None):
    script = Script(link)
    script.add(ev.Started, name, "gpu17", 4242, "linear.yaml")
    return script.add(ev.Phase, "importing", "torch")


def built(name="linear", link=None, **setup):
    """A run that is ready for its first step."""
    script = starting(name, link)
    script.add(ev.Phase, "building", "model, data and optimizer", after=2.4)
    fields = {"device": "cuda:0", "device_name": "NVIDIA H100 80GB HBM3", "backend": "cuda"}
    fields |= {"precision": "fp16", "total_steps": 300_000, "parameters": 68}
    script.add(ev.Setup, **fields | setup, after=0.6)
    gpus = () if setup.get("device") == "cpu" else (h100(),)
    script.add(ev.Machine, gpus, cpu=104.0, rss=int(1.4 * GB), memory_used=20 * GB, memory_total=128 * GB)
    return script.add(ev.StatusChanged, "running").add(ev.Phase, "training")


def on_cpu():
    return built(device="cpu", device_name="Xeon", backend="cpu tape", precision="fp32")


def trained(script=None, **extra):
    """Warmup, graph, a spell of eager, graph again and a recapture."""
    script = (script or built()).train(3, WARMUP, **extra)
    script.add(ev.Captured, 3, 21, 2 * 2**20, 0.002).train(15_997, **extra)
    script.add(ev.ModeChanged, 16_000, "eager").train(6000, EAGER, **extra)
    script.add(ev.ModeChanged, 22_000, "graph").train(10_000, **extra)
    script.add(ev.Output, "epoch 3 done").add(ev.Captured, 32_000, 21, 2 * 2**20, 0.002)
    return script.train(9230, **extra)


SOURCE = """\
    def forward(self, x):
        # Keep the rows that matter.
        mask = x.sum(1) > 0.5
        return self.head(x[mask])
"""


def findings(file="/srv/project/model.py"):
    return (
        Finding("note", "side-effect", "`print` stops during replay.", file=file, line=12),
        Finding(
            "error",
            "dynamic-shape",
            "`x[mask]` has a size that depends on the data, so it cannot be captured.",
            fix="Use torch.where(mask, x, 0) and divide by mask.sum().",
            file=file,
            line=31,
            op="aten.index",
            module="blocks.0",
            stack=(StackFrame(file, 40, "step", "loss = model(x)"), StackFrame(file, 31, "forward")),
            tensors=(("x", "float32[16, 8]"), ("mask", "bool[16]")),
            source=SOURCE,
            source_start=28,
        ),
        Finding("error", "host-read", "`.item()` reads the device.", file=file, line=44, rank=1),
    )


def fallen_back(link=None, **where):
    script = built(link=link).train(3, WARMUP).add(ev.Findings, 3, findings(**where))
    script.add(ev.ModeChanged, 3, "graph", "model.py:31: `x[mask]` has a size that depends on the data")
    return script.train(900, EAGER)


def costly(split=12e-6):
    """The cheapest comes first."""
    where = {"file": "/srv/project/model.py", "source": SOURCE, "source_start": 28}
    return (
        Finding(
            "note",
            "host-read",
            "`item` reads a device tensor on the host.",
            "Return it.",
            line=29,
            effect="splits",
            seconds=split,
            **where,
        ),
        Finding(
            "note",
            "not-graphed",
            "An op in this backward waits.",
            line=30,
            effect="eager",
            seconds=85e-6,
            **where,
        ),
        Finding(
            "note",
            "host-state",
            "`self.seen` grew.",
            "Collect it outside.",
            line=31,
            effect="python",
            seconds=310e-6,
            **where,
        ),
    )


def followed():
    script = built().train(3, WARMUP).add(ev.Captured, 3, 21, 2 * 2**20, 0.002, 2)
    return script.add(ev.Findings, 7, costly()).train(9000, followed=True)


def edited():
    script = followed().add(ev.Findings, 9003, ()).train(4000)
    return script.add(ev.EditTimed, script.step, 340e-6, 34e-6, "followed", "sealed")


def profiled(script, mode):
    slow = 40 if mode == "eager" else 1
    top = (
        ev.Kernel("void at::native::vectorized_elementwise_kernel<4, FillFunctor<float>>", 9e-6, 6),
        ev.Kernel("sm90_xmma_gemm_f16f16_f16f32_f32_tn_n", 5e-6, 2),
    )
    idle = 0.97 if mode == "eager" else 0.12
    return script.add(ev.Profiled, script.step, mode, 20, 34e-6 * slow, 21, idle, top, f"/runs/{mode}.json")


def recorded(script, **config):
    command = ("cgtop", "linear.yaml", *(f"{key}={value}" for key, value in config.items()))
    settings = {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": config.pop("lr", 0.1)}}}
    hardware = {"cpu": "Xeon", "cores": 16, "memory": 128 * GB, "gpus": [{"name": "H100", "memory": 80 * GB}]}
    git, versions = ev.Git("3f2a" * 10, dirty=True), {"python": "3.12.3", "torch": "2.11.0"}
    settings |= {"precision": "fp16", **config}
    return script.add(ev.Provenance, command, "/srv/project", settings, git, versions, hardware)


def sweep(size=3):
    """Run k falls to k / 10 and takes k ms a step. The second has finished; the third validates best."""
    scripts = []
    for k in range(1, size + 1):
        script = recorded(built(f"m-{k}", total_steps=6000), lr=k / 100, seed=k % 2)
        for _ in range(6 if k == 2 else 5):
            n = np.arange(script.step + 1, script.step + 1001)
            loss = k / 10 + 1 / (1 + n * k / 600) + (n * 2654435761 % 1009) / 20_000
            script.steps(loss=loss, loss_scale=1, lr=k / 100, skipped=0, grad_norm=k / np.sqrt(n), after=k)
            script.add(ev.Validated, script.step, {"loss": 0.5 + abs(k - 3) / 10 + 300 / script.step})
        script.add(ev.Timing, script.step, "graph", k / 1000)
        scripts.append(script.add(ev.StatusChanged, "finished") if k == 2 else script)
    return scripts


def with_many_metrics(count=14):
    layers = {f"layer{k}/norm": lambda n, noise, k=k: k + np.sin(n / 900 / (k + 1)) for k in range(count)}
    return trained(**layers, momentum=lambda n, noise: 0.9)


def ranked(ranks):
    script = trained(built(ranks=ranks))
    for rank in range(1, ranks):
        script.add(ev.Timing, script.step, "graph", 50e-6 if rank == 2 else 35e-6, rank=rank)
        script.add(ev.Machine, (h100(rank % 8, utilization=90.0 - rank),), rank=rank)
    return script


def with_layers(script=None, blocks=4):
    """`blocks.1.up` has a gradient that grows and overflows; `blocks.0.down` has one that underflows."""
    script = script or trained()
    modules = [("", -1, "Net", 0), ("embedding", 0, "Embedding", 65_536), ("blocks", 0, "Sequential", 0)]
    for block in range(blocks):
        modules.append((str(block), 2, "Block", 0))
        parts = (("norm", "LayerNorm", 512), ("up", "Linear", 263_168), ("act", "GELU", 0))
        at = len(modules) - 1
        modules += [(name, at, kind, size) for name, kind, size in (*parts, ("down", "Linear", 262_400))]
    script.add(ev.Layers, *zip(*modules, strict=True))
    for number in range(1, 25):
        figures = np.zeros(1 + 3 * blocks, ev.LAYER_FIGURES)
        wobble = (np.arange(len(figures)) * 7 + number * number) % 11 / 40
        figures["weight"], figures["gradient"], figures["peak"] = 16 + number / 4, 0.1 + wobble, 0.04
        figures[5]["gradient"], figures[5]["overflows"], figures[5]["peak"] = 1.3**number, number // 8, 0.9
        figures[3]["underflow"] = 0.31
        script.add(ev.LayerSample, script.step - 24 + number, figures.tobytes(), number)
    parts = {"weights": 9, "gradients": 9, "optimizer": 18, "graphs": 122, "batches": 4, "tensors": 33}
    parts |= {"cache": 60, "cuda": 700, "others": 274}
    script.add(
        ev.MemorySplit, script.step, {name: size << 20 for name, size in parts.items()}, 1229 << 20, 80 * GB
    )
    return script


def overflowed():
    script, message = with_layers(), "The gradient of `weight` in `blocks.1.up` (Linear) overflows."
    fix, place = "Normalise the layer's input.", {"file": "model.py", "line": 31}
    script.add(ev.Overflow, script.step, "blocks.1.up", "gradient", message, fix, **place)
    return script.add(ev.Findings, script.step, (Finding("note", "overflow", message, fix, **place),))


def profiled_by_module():
    script = with_layers()
    times = [
        ("embedding", 4e-6, 21e-6, 3),
        ("blocks.0.up", 12e-6, 30e-6, 5),
        ("blocks.1.up", 11e-6, 90e-6, 5),
    ]
    top, modules = (ev.Kernel("gemm", 150e-6, 9),), tuple(ev.ModuleTime(*each) for each in times)
    return script.add(ev.Profiled, script.step, "graph", 8, 220e-6, 17, 0.05, top, "", modules, 40e-6)
