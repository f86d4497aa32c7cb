"""Python that changes something, or reads what cannot be guarded, is never sealed. Guards miss nothing."""

import gc
import sys
import textwrap
import time
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cgtop.core.graphs.undo import Undo
from cgtop.core.purity.sealing import Guard, Watcher

HEAD = """
import collections, contextvars, copy, ctypes, dataclasses, datetime, enum, functools, itertools, logging
import math, operator, os, queue, random, threading, time, types, warnings, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
opt = torch.optim.AdamW(model.parameters())
class Box: pass
box = Box()
def step(x):
    opt.zero_grad()
    (model(x).mean() * weight()).backward()
    opt.step()
def weight():
"""
BLAMED = HEAD.count("\n") + 1


@pytest.fixture
def program(tmp_path):
    def load(body, setup=""):
        path = tmp_path / "program.py"
        source = f"{HEAD}    {body}\n    return 1.0\n{textwrap.dedent(setup)}\n"
        path.write_text(source)
        scope = {"__name__": "program", "__file__": str(path)}
        exec(compile(source, path, "exec"), scope)
        return scope

    return load


def verdict(fn, *args, device="cpu", **options):
    watcher = Watcher(fn, device=device, **options)
    for _ in range(3):
        _, found = watcher(args)
        if isinstance(found, Guard) or found[0].kind != "unsettled":
            return found
    raise AssertionError("it never settled")


IMPURE = [
    ("calls", "torch.get_num_threads()", ""),
    ("changes", "global n; n += 1", "n = 0"),
    ("changes", "box.n += 1", "box.n = 0"),
    ("changes", "Box.n += 1", "Box.n = 0"),
    ("changes", "box.flag = not box.flag", "box.flag = True"),
    ("changes", "model.last = torch.ones(1)", ""),
    ("changes", "setattr(model, 'la' + str('st'), torch.ones(1))", ""),
    ("changes", "vars(box)['n'] += 1", "box.n = 0"),
    ("changes", "globals()['n'] += 1", "n = 0"),
    ("changes", "kept.append(1)", "kept = []"),
    ("changes", "keep(1)", "keep = [].append"),
    ("changes", "kept.rotate()", "kept = collections.deque([1, 2])"),
    ("changes", "kept.move_to_end(next(iter(kept)))", "kept = collections.OrderedDict(a=1, b=1)"),
    ("changes", "counts['a'] += 1", "counts = collections.Counter()"),
    ("changes", "array[0] += 1", "array = np.zeros(3)"),
    ("changes", "weight.calls += 1", "weight.calls = 0"),
    ("changes", "local.n += 1", "local = threading.local(); local.n = 0"),
    ("changes", "variable.set(variable.get() + 1)", "variable = contextvars.ContextVar('v', default=0)"),
    ("changes", "opt.param_groups[0]['lr'] *= 0.9", ""),
    ("changes", "schedule.step()", "schedule = torch.optim.lr_scheduler.StepLR(opt, 100)"),
    ("changes", "model[0].bias.data = model[0].bias.data + 1", ""),
    ("changes", "model[0].bias.register_hook(lambda g: g)", ""),
    ("changes", "model.register_forward_hook(lambda *a: None)", ""),
    ("calls", "time.time()", ""),
    ("calls", "datetime.datetime.now()", ""),
    ("calls", "random.random()", ""),
    ("calls", "random.choice([1, 2])", ""),
    ("calls", "np.random.rand()", ""),
    ("calls", "np.random.default_rng().random()", ""),
    ("calls", "rng.random()", "rng = np.random.default_rng(0)"),
    ("calls", "draw()", "draw = functools.partial(random.random)"),
    ("calls", "next(iter(time.time, 0))", ""),
    ("calls", "collections.defaultdict(time.time)[0]", ""),
    ("calls", "print(end='')", ""),
    ("calls", "list(map(print, ['']))", ""),
    ("calls", "logging.getLogger('program').error('x')", ""),
    ("calls", "warnings.warn('x')", ""),
    ("calls", "open(__file__).close()", ""),
    ("calls", "io.FileIO(__file__)", "import io"),
    ("calls", "os.path.exists(__file__)", ""),
    ("calls", "import time as clock; clock.time()", ""),
    ("calls", "from numpy.random import rand; rand()", ""),
    ("calls", "import numpy.random; numpy.random.rand()", ""),
    ("calls", "work.put(1); work.get()", "work = queue.Queue()"),
    ("calls", "with lock: pass", "lock = threading.Lock()"),
    ("calls", "id(box)", ""),
    ("calls", "list(map(id, [Box()]))", ""),
    ("calls", "eval('1')", ""),
    ("calls", "model[0].bias.data_ptr()", ""),
    ("calls", "model[0].bias.tolist()", ""),
    ("calls", "torch.manual_seed(0)", ""),
    ("calls", "torch.get_rng_state()", ""),
    ("calls", "generator.manual_seed(0)", "generator = torch.Generator()"),
    ("calls", "with torch.random.fork_rng([]): pass", ""),
    ("calls", "scaler.get_scale(); time.time()", "scaler = torch.amp.GradScaler('cpu')"),
    ("calls", "get(box, 'w')", "box.w = 1; get = getattr"),
    ("calls", "operator.attrgetter('w')(box)", "box.w = 1"),
    ("reads", "get(box)", "box.w = 1; get = operator.attrgetter('w')"),
    (
        "calls",
        "checkpoint(draw, use_reentrant=False)",
        "from torch.utils.checkpoint import checkpoint; draw = functools.partial(random.randint, 0, 1)",
    ),
    ("reads", "model[0].bias._version", ""),
    ("reads", "next(numbers)", "numbers = itertools.count()"),
    ("reads", "next(numbers)", "numbers = (n for n in range(99))"),
    ("reads", "for _ in numbers: break", "numbers = iter(range(99))"),
    ("reads", "shared.value", "shared = ctypes.c_int(1)"),
    ("reads", "rand()", "rand = ctypes.CDLL(None).rand"),
    ("reads", "view[0]", "view = memoryview(bytearray(1))"),
    ("too-large", "table[0]", "table = [1.0] * 20_000"),
    ("too-large", "table[0]", "table = np.ones(20_000)"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "body", "setup"), IMPURE, ids=[case[1] for case in IMPURE])
def test_impure_python_is_blamed_at_its_line(program, kind, body, setup):
    scope = program(body, setup)
    found = verdict(scope["step"], torch.ones(2, 4))
    assert not isinstance(found, Guard)
    assert (kind, scope["__file__"], BLAMED) in [(one.kind, one.file, one.line) for one in found], found


SLOTTED = "class Slotted: __slots__ = ('w',)\nbox = Slotted(); box.w = 1"
CLOSURE = (
    "def make(w):\n    def put(v):\n        nonlocal w; w = v\n    return lambda: w, put\nget, put = make(1)"
)
PROPERTY = "Box.w = property(lambda self: self.hidden); box.hidden = 1"
FORWARDING = "Box.__getattr__ = lambda self, name: getattr(inner, name); inner = types.SimpleNamespace(w=1)"
PROTOCOL = """
import typing
@typing.runtime_checkable
class Sized(typing.Protocol):
    w: float
"""
PYTREE = """
from torch.utils._pytree import register_dataclass, tree_leaves
register_dataclass(Config := dataclasses.make_dataclass(f"Config{id(box)}", ["w"]))
cfg = Config(1)
"""
GUARDED = [
    ("return w", "w = 1.0", "w = 1"),
    ("return w", "w = 0.0", "w = -0.0"),
    ("return w", "w = np.float32(1)", "w = np.float32(2)"),
    ("return w", "w = 1.0", "del w"),
    ("return len('a')", "", "len = lambda text: 2"),
    ("return cfg['w']", "cfg = {'w': 1}", "cfg['w'] = 2"),
    ("return cfg.get('w', 1)", "cfg = {}", "cfg['w'] = 2"),
    ("return cfg.get('w', 1)", "cfg = {'v': 2}", "cfg['w'] = cfg.pop('v')"),
    ("return len(a) - len(b)", "a, b = [1, 1], [1, 1]", "b.append(a.pop())"),
    ("return w[7]", "w = [1] * 300", "w[7] = 2"),
    ("return w[0][0]", "w = ([1],)", "w[0][0] = 2"),
    ("return 1 in w", "w = {1}", "w.clear()"),
    ("return sum(w)", "cfg = {'w': 1}; w = cfg.values()", "cfg['w'] = 2"),
    ("return w['w']", "cfg = {'w': 1}; w = types.MappingProxyType(cfg)", "cfg['w'] = 2"),
    ("return w[-1]", "w = collections.deque([1, 1], 2)", "w.append(2)"),
    ("return float(np.sqrt(w[3]))", "w = np.ones(1000)", "w[3] = 2"),
    ("return box.w", "box.w = 1", "box.w = 2"),
    ("return box.w", "Box.w = 1", "box.w = 2"),
    ("return box.w", "Box.w = 1", "Box.w = 2"),
    ("return box.w", "box.w = 1", "box.__dict__ = {'w': 2}"),
    ("return box.w", "box.w = 1", "Box.w = property(lambda self: 2)"),
    ("return box.w", SLOTTED, "box.w = 2"),
    ("return box.w", PROPERTY, "box.hidden = 2"),
    ("return box.w", FORWARDING, "inner.w = 2"),
    ("return Box().w", "Box.w = 1", "Box.w = 2"),
    ("return type(box).w", "Box.w = 1", "Box.w = 2"),
    ("return type(box)().w", "Box.w = 1", "Box.w = 2"),
    ("return type(box).__name__ == 'Box'", "", "box.__class__ = type('Other', (), {})"),
    ("return bool(box)", "", "Box.__bool__ = lambda self: False"),
    ("return hasattr(box, 'w')", "", "box.w = 2"),
    ("return getattr(box, 'w', 1)", "", "Box.w = 2"),
    ("return getattr(box, 'w' + str(1))", "box.w1 = 1", "box.w1 = 2"),
    ("return getattr([box][0], 'w' + str(1))", "box.w1 = 1", "box.w1 = 2"),
    ("return sum([getattr(box, k) for k in ('v', 'w')])", "box.v = box.w = 1", "box.w = 2"),
    ("return functools.reduce(getattr, ['w'], box)", "box.w = 1", "box.w = 2"),
    ("return object.__getattribute__(box, 'w')", "box.w = 1", "box.w = 2"),
    ("return float('{0.w}'.format(box))", "box.w = 1", "box.w = 2"),
    ("return float(form.format(box))", "box.w = 1; form = '{0.w}'", "box.w = 2"),
    ("return sum(vars(box).values())", "box.w = 1", "box.v = 2"),
    ("return sum(box.__dict__.values())", "box.w = 1", "box.v = 2"),
    ("return box.__dict__['w']", "box.w = 1", "box.w = 2"),
    ("return copy.copy(cfg)['w']", "cfg = {'w': 1}", "cfg['w'] = 2"),
    ("return globals().get('w', 1)", "", "w = 2"),
    ("return get()", CLOSURE, "put(2)"),
    ("return get()", "def get(w=1): return w", "get.__defaults__ = (2,)"),
    ("return get()", "def get(*, w=1): return w", "get.__kwdefaults__['w'] = 2"),
    ("return get()", "def get(): return 1", "get.__code__ = (lambda: 2).__code__"),
    ("return get()", "get = functools.partial(lambda w: w, w=1)", "get.keywords['w'] = 2"),
    ("return get()", "w = 1; get = functools.cache(lambda: w); get()", "w = 2; get.cache_clear(); get()"),
    ("return get()[0]", "get = functools.lru_cache(4)(lambda: [1]); get()", "get()[0] = 2"),
    ("return ref().w", "box.w = 1; ref = weakref.ref(box)", "box.w = 2"),
    ("return local.w", "local = threading.local(); local.w = 1", "local.w = 2"),
    ("return flag.is_set()", "flag = threading.Event()", "flag.set()"),
    ("return settings.w", "settings = types.ModuleType('s'); settings.w = 1", "settings.w = 2"),
    ("return [settings][0].w", "settings = types.ModuleType('s'); settings.w = 1", "settings.w = 2"),
    ("return box.s.w", "box.s = types.ModuleType('s'); box.s.w = 1", "box.s.w = 2"),
    ("return kind.value", "Kind = enum.Enum('Kind', 'A B'); kind = Kind.A", "kind = Kind.B"),
    ("return cfg.w", "cfg = dataclasses.make_dataclass('C', ['w'])(1)", "cfg.w = 2"),
    ("return isinstance(box, Sized)", PROTOCOL, "box.w = 2"),
    ("return tree_leaves(cfg)[0]", PYTREE, "cfg.w = 2"),
    ("pass", "", "opt.step = lambda: None"),
    ("return 'SEALING_W' in os.environ", "", "monkeypatch.setenv('SEALING_W', '1')"),
    ("return opt.param_groups[0]['lr']", "", "opt.param_groups[0]['lr'] = 1.0"),
    ("return s.get_last_lr()[0]", "s = torch.optim.lr_scheduler.StepLR(opt, 1)", "s.step()"),
    ("return model[0].bias.w", "model[0].bias.w = 1", "model[0].bias.w = 2"),
    ("return w", "w = torch.ones(())", "w = torch.ones(())"),
    ("return w.sum()", "w = torch.ones(2, 2)", "w.t_()"),
    ("return w.sum()", "w = torch.ones(2, 2)", "w.data = w.data[:1]"),
    ("pass", "", "model[1].p = 0.1"),
    ("pass", "", "model[1].__class__ = nn.Identity"),
    ("pass", "", "model.append(nn.ReLU())"),
    ("pass", "", "model[0].forward = torch.sin"),
    ("pass", "", "model[0].compile()"),
    ("pass", "", "model[0].requires_grad_(False)"),
    ("pass", "", "model[0].bias.data = torch.ones(4)"),
    ("pass", "", "model[0].bias.register_hook(torch.sin)"),
    ("pass", "", "model[0].bias.register_post_accumulate_grad_hook(print)"),
    (
        "pass",
        "h = model[0].bias.register_hook(torch.sin)",
        "h.remove(); model[0].bias.register_hook(torch.cos)",
    ),
    ("pass", "", "model[0].register_forward_pre_hook(print)"),
    ("pass", "", "opt.register_step_post_hook(print)"),
    ("pass", "w = 1; opt.register_step_post_hook(lambda *a: model[0].bias.data.mul_(w))", "w = 2"),
    ("pass", "w = 1; model[0].bias.register_hook(lambda g: g * w)", "w = 2"),
    ("pass", "", "monkeypatch.setattr(F, 'dropout', torch.sin)"),
    ("pass", "", "monkeypatch.setattr(nn.Linear, 'forward', torch.sin)"),
    ("pass", "", "monkeypatch.setattr(torch.Tensor, 'mean', torch.sum, raising=False)"),
    ("pass", "", "monkeypatch.setattr(torch.Tensor, 'backward', torch.sum)"),
    ("pass", "", "monkeypatch.setattr(torch.backends.cudnn, 'benchmark', True)"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "setup", "change"), GUARDED, ids=[f"{c[0]}|{c[2]}" for c in GUARDED])
def test_a_change_from_outside_trips_the_guard(program, monkeypatch, body, setup, change):
    scope = program(body, setup)
    scope["monkeypatch"] = monkeypatch
    guard = verdict(scope["step"], torch.ones(2, 4))
    assert isinstance(guard, Guard), guard
    assert guard.changed() == ""
    exec(change, scope)
    assert guard.changed()
    assert guard.changed()


@pytest.mark.parametrize(
    "inside",
    [
        lambda: torch.device("meta"),
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: torch.autograd.graph.save_on_cpu(),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        lambda: torch.nn.modules.module.register_module_forward_hook(print),
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ],
)
def test_torchs_own_settings_are_guarded(program, inside):
    guard = verdict(program("pass")["step"], torch.ones(2, 4))
    with inside():
        assert guard.changed()
    assert guard.changed() == ""


def test_what_is_never_read_may_be_huge_and_may_change(program):
    scope = program("return cfg['w']", "cfg = {'w': 1.5}; model.history = [{} for _ in range(50_000)]")
    guard = verdict(scope["step"], torch.ones(2, 4))
    for step in range(6):
        scope["model"].history.append({})
        scope["model"].steps = step
        scope["cfg"]["w"] = float("1.5")
        scope["opt"].param_groups[0]["lr"] *= 0.5
        assert guard.changed() == ""
    scope["cfg"]["w"] = 3.0
    assert guard.changed() == "`cfg['w']` changed from 1.5 to 3.0"


@pytest.mark.parametrize("warm", ["Box()", "box"])
def test_a_store_that_the_interpreter_has_specialised_trips_the_guard(program, warm):
    scope = program("return box.w", "def put(box, w): box.w = w\nput(box, 1)")
    guard = verdict(scope["weight"])
    exec(f"for _ in range(999): put({warm}, 1)", scope)
    assert guard.changed() == ""
    scope["put"](scope["box"], 2)
    assert guard.changed() == "`box.w` changed from 1 to 2"


def test_a_branch_that_is_not_taken_does_not_count(program):
    scope = program("if loud:\n        print(np.random.rand())", "loud = False")
    guard = verdict(scope["step"], torch.ones(2, 4))
    scope["loud"] = True
    assert guard.changed() == "`loud` changed from False to True"


def test_host_tensors_are_guarded_by_value(program):
    scope = program("return w", "w = torch.ones(())")
    guard = verdict(scope["weight"], device="cuda")
    scope["w"].add_(1)
    assert guard.changed() == "`w` has another value"


def test_a_custom_optimizers_counter_is_a_change():
    class Counting(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["count"] += 1

    optimizer = Counting([torch.ones(1)], {"count": 0})
    assert [one.kind for one in verdict(lambda: optimizer.step())] == ["changes"]


def test_a_hook_that_only_autograd_holds_is_watched():
    def attach(calls):
        node.register_hook(lambda *gradients: calls.append(1))

    weight = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(weight).node
    attach([])
    assert [one.kind for one in verdict(lambda: (weight * 2).backward())] == ["changes"]


def test_arguments_may_not_be_changed_and_their_tensors_are_not_guarded():
    x = torch.ones(2)
    assert verdict(lambda batch: batch["x"] * 2, {"x": x}).tensors == []
    watcher = Watcher(lambda batch: batch.pop("x").requires_grad_(), device="cpu")
    found = [watcher(({"x": torch.ones(2)},))[1] for _ in range(2)]
    assert [one.kind for one in found[1]] == ["changes"]


def test_state_that_only_trusted_code_leads_to_is_guarded(tmp_path):
    class Task:
        weight = 1.0

        def step(self):
            return self.weight

    loop = {"task": Task(), "calls": 0}
    exec(compile("def run():\n global calls; calls += 1; task.step()", tmp_path / "loop.py", "exec"), loop)
    guard = verdict(loop["run"], trusted=[str(tmp_path)])
    loop["task"].weight = 2.0
    assert "weight" in guard.changed()


def test_an_index_that_trusted_code_passes_counts_only_if_it_is_used(tmp_path):
    def run_with(step):
        loop = {"step": step, "calls": 0}
        exec(
            compile("def run():\n global calls; calls += 1; step(calls)", tmp_path / "loop.py", "exec"), loop
        )
        return verdict(loop["run"], trusted=[str(tmp_path)])

    assert isinstance(run_with(lambda index: torch.ones(1)), Guard)
    assert [one.message for one in run_with(lambda index: torch.ones(1) * index)] == [
        "`index` is different on each call"
    ]


def test_watching_keeps_no_activation_alive():
    def inner(batch):
        alive.append(weakref.ref(batch[0]))
        return batch[0] * 2

    alive, weight = [], torch.ones(1, requires_grad=True)
    watcher = Watcher(
        lambda: checkpoint(inner, [weight * 2], use_reentrant=False).sum().backward(), device="cpu"
    )
    watcher()
    gc.collect()
    assert [one() for one in alive] == [None] * len(alive)


def test_the_callers_own_modes_do_not_count(program):
    scope = program("pass")
    watcher = Watcher(scope["step"], device="cpu")
    for _ in range(2):
        with Undo(), torch.device("cpu"):
            _, guard = watcher((torch.ones(2, 4),))
    assert isinstance(guard, Guard), guard
    with torch.device("cpu"):
        assert guard.changed() == ""
        with torch.autocast("cpu"):
            assert guard.changed() == ""


def test_each_call_runs_once_and_hooks_are_put_back():
    calls, hooks = [], (sys.gettrace(), sys.getprofile())
    watcher = Watcher(lambda n: calls.append(n) or 1 / n, device="cpu")
    assert watcher((2,))[0] == 0.5
    with pytest.raises(ZeroDivisionError):
        watcher((0,))
    assert calls == [2, 0]
    assert (sys.gettrace(), sys.getprofile()) == hooks


def test_a_profiler_keeps_its_hook():
    sys.setprofile(lambda *event: None)
    try:
        result, found = Watcher(lambda: 1, device="cpu")()
    finally:
        sys.setprofile(None)
    assert result == 1
    assert "profiler" in found[0].message


@pytest.mark.parametrize(
    "change", ["box.scale = 3", "del box.scale", "del box.unread; box.extra = 1", "vars(box).clear()"]
)
def test_an_object_that_is_often_written_to_is_still_guarded(program, change):
    scope = program("box.scale, getattr(box, 'extra', 0)", "box.scale = 2")
    guard = verdict(scope["step"], torch.ones(2, 4))
    for count in range(6):
        scope["box"].unread = count
        assert guard.changed() == guard.changed() == ""
    exec(change, scope)
    assert "`box." in guard.changed()
    assert "`box." in guard.changed()


def test_a_finalizer_that_the_collector_runs_is_no_part_of_the_call():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            finalized.append(time.time())

    def trusted_loop():
        Garbage()
        gc.collect(0)

    # Only what this calls is watched, and a finalizer looks like a call of its own.
    trusted_loop.__code__ = trusted_loop.__code__.replace(co_filename="/loop.py")
    Garbage.__init__.__code__ = Garbage.__init__.__code__.replace(co_filename="/loop.py")
    finalized = []
    assert isinstance(verdict(lambda: trusted_loop(), trusted=["/loop.py"]), Guard)
    assert len(finalized) >= 2
