"""Random training programs, written as Python source from a seed.

Every variable of a step has the shape (rows, 4). A `smooth` program has no kink, and decides by its inputs
alone, so rounding cannot send two runs of it different ways.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass

CALLS = 14

_SETUP = """\
torch.manual_seed({seed})
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, factor):
        ctx.save_for_backward(value)
        ctx.factor = factor
        return value.sin() * factor
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos() * ctx.factor, None
net = nn.ModuleDict(dict(a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4, bias=False),
    norm=nn.LayerNorm(4, eps=0.1), batch=nn.BatchNorm1d(4, eps=0.1), drop=nn.Dropout(0.25),
    block=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))).to(device)
gain = nn.Parameter(torch.rand(4).to(device) + 0.5)
weights = [*net.parameters(), gain]
optimizer = {optimizer}
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
total, table = torch.zeros(4, device=device), torch.rand(4, 4).to(device)
row = table[1]
state = dict(calls=0, weight=0.5, flag=True, carried=torch.zeros(4, device=device))
host = random.Random({seed})
own = torch.Generator(device).manual_seed(5)
"""

_OPTIMIZERS = (
    "torch.optim.SGD(weights, 0.05)",
    "torch.optim.SGD(weights, 0.03, momentum=0.5, weight_decay=0.01)",
    "torch.optim.Adam(weights, 0.01, eps=0.05)",
    "torch.optim.AdamW(weights, 0.01, eps=0.05)",
)

# Backward needs no result of these, so it may be written to.
_WRITABLE = (
    "net.a({0})", "net.b({0})", "net.c({0})", "net.block({0})", "{0} + {1}", "{0} - 0.5 * {1}",
    "{0}.sin() * {1}", "{0} * gain", "{0} + row", "{0}.sin() @ table", "{0}.clone()", "{0}.flip(1)",
    "{0}.cos() / 2", "{0} + total", "torch.cat([{0}[:, 2:], {1}[:, :2]], 1)",
    "{0} - {1}.mean(0, keepdim=True)", "torch.where(x > 0, {0}, {1})", "{0}.masked_fill(x < -0.5, 0.25)",
    "torch.stack([{0}, {1}]).mean(0)", "F.gelu({0})", "{0}.cumsum(1) * 0.5",
    "F.linear({0}, net.a.weight.t())", "{0} * state['weight']", "{0} + state['carried']",
    "{0} + torch.arange(4, device=device) * 0.1", "{0} + torch.randn_like(x) * 0.1",
    "{0}.double().sin().float()", "{0}.gather(1, x.argsort(1))", "{0}.chunk(2, 1)[1].repeat(1, 2)",
    "{0} + torch.ones_like({1})",
)  # fmt: skip
_READ_ONLY = (
    "{0}.tanh()", "{0}.sigmoid()", "{0}.softmax(1)", "net.norm({0}.float())", "net.batch({0}.float())",
    "{0}.mean(1, keepdim=True).expand(-1, 4)",
)  # fmt: skip
_KINKS = ("{0}.relu()", "{0}.abs()", "torch.maximum({0}, {1})", "{0}.clamp(-0.5, 0.5)", "{0}.sort(1).values")
_ALIASES = (
    "{0}", "{0}[:]", "{0}.view(-1, 2, 2).flatten(1)", "{0}.t().t()", "{0}.detach()", "{0}.contiguous()",
    "{0}.unsqueeze(0)[0]", "{0}.float()", "net.drop({0})",
)  # fmt: skip
_WRITES = (
    "{0}.mul_(0.5)", "{0} += {1}.sin()", "{0}[:, :2].mul_(-1)", "{0}[0] = 0.5", "{0}[:, 1] = {1}[:, 2] * 2",
    "{0}.t()[3].zero_()", "{0}.masked_fill_(x > 1, 0)", "{0}.add_(gain)", "{0}[x > 0.5] = 0.1",
)  # fmt: skip
_STATE_WRITES = (
    "total.mul_(0.5).add_({0}.detach().mean(0).tanh())",
    "total[:2] = {0}.detach()[0, 2:].tanh()",
    "state['carried'].copy_({0}.detach()[-1].tanh())",
)
_NUMBERS = (
    "{0} * (1 / (1 + state['calls']))", "{0} + host.random()", "{0} / (1 + state['calls'] % 3)",
    "host.random() - {0}", "torch.lerp({0}.float(), {1}.float(), host.random())",
    "{0}.roll(state['calls'] % 2, 1)", "{0} + torch.tensor([state['calls'] * 0.1, 0, 1, 0], device=device)",
    "{0} * {1}.tanh().mean().item()", "{0} + torch.rand(4).to(device)",
    "{0} + torch.rand(4, device=device, generator=own)", "Scaled.apply({0}, host.random())",
    "{0} + {1}[x[:, 0] > 0].sum(0) * 0.2",
)  # fmt: skip
_READS = (
    "{0}.sum().item()", "{0}[0].tolist()", "float({0}.detach()[0, 1])",
    "{0}.detach().float().cpu().numpy().tolist()", "({0}.shape, {0}.stride(), {0}.dtype, {0}.requires_grad)",
    "({0}.is_leaf, {0}.grad_fn is None)", "total.tolist()", "{0}", "{0}.detach()", "{0}[1:, 1]",
    "{0}.detach().clone()", "gain.grad", "net.a.weight.grad",
)  # fmt: skip
_OUTSIDE = (
    "optimizer.param_groups[0]['lr'] *= 0.5", "state['weight'] += 0.125", "state['flag'] = not state['flag']",
    "net.train(not net.training)", "gain.data.mul_(0.9)", "gain.data = gain.data * 0.9", "total.zero_()",
    "table = table * 0.9", "row.add_(0.1)", "state['carried'] = torch.rand(4).to(device)",
    "torch.manual_seed(3)", "net.b.requires_grad_(not net.b.weight.requires_grad)",
    "net.drop.p = 0.5 - net.drop.p / 2", "schedule.step()",
    "net.load_state_dict({name: value * 0.9 for name, value in net.state_dict().items()})",
    "optimizer.zero_grad()", "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "see('draw', torch.rand(2, device=device))",
    "net.a.register_forward_hook(lambda module, given, result: result * 0.9)", "net.block[1] = nn.Sigmoid()",
    "optimizer = torch.optim.SGD(weights, 0.02, momentum=0.3)", "see('validation', net.block(x).detach())",
    "gain.register_hook(lambda grad: grad * 0.5)", "optimizer.state.clear()",
)  # fmt: skip


@dataclass(frozen=True)
class Program:
    """`source` defines `step(x, y, tag)` and `between(call, x)`, which observe by `see(label, value)`."""

    source: str
    rows: tuple[int, ...]  # of each call's batch
    autocast: bool
    watched: bool  # sealing is given a try, which takes longer than all the rest


def program(seed, smooth=False):
    return _Writer(seed, smooth).program()


class _Writer:
    def __init__(self, seed, smooth):
        self.seed, self.smooth, self.random = seed, smooth, random.Random(seed)
        self.pure = self.chance(0.15)
        self.lines, self.depth = [], 1
        self.memory = {"x": "x"}  # each variable in scope, and the one whose memory it may share
        self.writable = set()  # memories that no backward needs yet
        self.autocast = self.no_grad = False

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        return self.random.choice(list(options))

    def emit(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    def see(self, value):
        self.emit(f"see({len(self.lines)}, {value})")

    @contextmanager
    def block(self, head):
        self.emit(head)
        self.depth += 1
        yield
        self.depth -= 1

    def variable(self):
        names = list(self.memory)
        return self.pick(names[-2:] if self.chance(0.6) else names)

    def expression(self, forms):
        form, names = self.pick(forms), (self.variable(), self.variable())
        if form not in ("{0} + {1}", "{0}.clone()", "{0} + row"):
            self.writable -= {self.memory[name] for name in names}
        return form.format(*names)

    def assign(self, value, shares=None, writable=False):
        name = f"v{len(self.lines)}"
        self.emit(f"{name} = {value}")
        self.memory[name] = self.memory[shares] if shares else name
        if writable and not self.no_grad:
            self.writable.add(name)
        return name

    def compute(self):
        if self.chance(0.7):
            return self.assign(self.expression(_WRITABLE), writable=True)
        return self.assign(self.expression(_READ_ONLY + (() if self.smooth else _KINKS)))

    def alias(self):
        of, form = self.variable(), self.pick(_ALIASES)
        if self.no_grad:
            self.writable.discard(self.memory[of])
        self.assign(form.format(of), shares=of)

    def write(self):
        targets = [name for name, memory in self.memory.items() if memory in self.writable]
        target, other = self.pick(targets) if targets else self.compute(), self.variable()
        if self.memory[target] in self.writable:
            other = self.assign(f"{other} + 0")
            self.emit(self.pick(_WRITES).format(target, other))

    def write_state(self):
        self.emit(self.pick(_STATE_WRITES).format(self.variable()))

    def function(self):
        self.assign(self.expression(["Scaled.apply({0}, 0.5)"]))

    def without_grad(self):
        was, self.no_grad = self.no_grad, True
        with self.block("with torch.no_grad():"):
            self.compute()
            self.statements(self.random.randint(0, 2))
        self.no_grad = was

    def with_autocast(self):
        self.autocast = True
        with self.block("with torch.autocast(device, torch.bfloat16):"):
            self.assign(self.expression(_WRITABLE[:4]))
            self.statements(self.random.randint(0, 2))
        self.writable.clear()
        for name in list(self.memory)[1:]:
            self.emit(f"{name} = {name}.float()")

    def condition(self):
        if self.pure:
            return self.pick(["state['flag']", "net.training", "len(x) == 3"])
        decider = "x" if self.smooth else self.variable()
        return self.pick(
            [f"{decider}[0, 0] > 0", f"{decider}.mean().item() > 0.3", "host.random() < 0.2", "state['flag']",
             "state['calls'] % 2", f"state['calls'] == {self.random.randint(5, CALLS)}", "state['calls'] > 8"]
        )  # fmt: skip

    def branch(self):
        name, before = self.assign(self.expression(["{0} * 1"])), dict(self.memory)
        for head in (f"if {self.condition()}:", "else:")[: self.random.randint(1, 2)]:
            with self.block(head):
                self.statements(self.random.randint(1, 2))
                self.emit(f"{name} = {self.expression(_WRITABLE)}")
            self.memory = dict(before)

    def repeat(self):
        name = self.assign(self.expression(["{0} * 1"]))
        times = 2 if self.pure else self.pick([3, "1 + state['calls'] % 3"])
        with self.block(f"for _ in range({times}):"):
            self.emit(f"{name} = net.{self.pick('abc')}({name}).tanh()")

    def number(self):
        self.assign(self.expression(_NUMBERS))

    def read(self):
        self.see(self.pick(_READS).format(self.variable()))

    def carry(self):
        self.emit(f"state['carried'] = {self.variable()}.detach()[0].float().tanh()")

    def hook(self):
        name, label = self.variable() if self.chance(0.3) else self.compute(), len(self.lines)
        with self.block(f"if {name}.requires_grad:"):
            hook = self.pick([f"lambda grad: see({label}, grad)", "lambda grad: grad * 0.5", None])
            if hook:
                self.emit(f"{name}.register_hook({hook})")
            else:
                self.emit(f"{name}.retain_grad()", f"retained.append({name})")

    def reseed(self):
        self.emit(
            self.pick(["torch.manual_seed(state['calls'] % 3)", "own.manual_seed(1)", "torch.manual_seed(7)"])
        )

    def fail(self):
        if self.chance(0.5):
            with self.block(f"if {self.condition()} and state['calls'] % 3 == 0:"):
                self.emit("raise Skipped")
            return
        with self.block("try:"):
            self.emit(f"{self.variable()}.view(-1, 7 if state['calls'] % 4 == 0 else 1).sum()")
        with self.block("except RuntimeError:"):
            self.see("'refused'")

    def statements(self, count):
        kinds = {self.compute: 10, self.alias: 3, self.write: 4, self.write_state: 1, self.function: 0.5}
        if self.depth < 3:
            kinds |= {self.without_grad: 1, self.branch: 1.5, self.repeat: 0.5}
        if self.depth == 1:
            kinds |= {self.with_autocast: 0.5}
        if not self.pure:
            kinds |= {
                self.number: 3,
                self.read: 3,
                self.carry: 0.5,
                self.hook: 1,
                self.reseed: 0.4,
                self.fail: 0.6,
            }
        for kind in self.random.choices(list(kinds), list(kinds.values()), k=count):
            kind()

    def loss(self):
        last = list(self.memory)[-1]
        forms = ["F.mse_loss({0}, y)", "({0} * y).mean()", "F.cross_entropy({0}, y.argmax(1))"]
        extra = self.pick(["", f" + {self.variable()}.sin().mean()", " + 0.01 * gain.square().sum()"])
        return self.pick(forms).format(f"({last} * gain).tanh()") + extra

    def backward(self):
        self.emit(f"loss = {self.loss()}")
        if not self.pure and self.chance(0.3):
            self.see("loss.item()")
        way = self.random.random()
        if way < 0.12:
            self.emit("loss.backward(retain_graph=True)", f"({self.loss()}).backward()")
        elif way < 0.18:
            self.emit("slope, = torch.autograd.grad(loss, gain, retain_graph=True)", "loss.backward()")
            self.emit("total.add_(slope, alpha=0.1)")
        elif way < 0.26:
            self.emit("loss.backward()", "(net.c(x) * gain).sin().mean().backward()")
        else:
            self.emit(self.pick(["loss.backward()", "(loss / 2).backward()"]))

    def update(self, zero):
        if self.chance(0.25):
            self.emit("nn.utils.clip_grad_norm_(weights, 0.5)")
        if self.chance(0.1):
            self.emit("gain.grad.mul_(0.5)")
        if not self.pure and self.chance(0.3):
            self.see(self.pick(["gain.grad", "gain.grad.norm().item()", "[each.grad for each in weights]"]))
        self.emit("optimizer.step()", *zero)
        if not self.pure and self.chance(0.2):
            self.emit("schedule.step()")
        if self.chance(0.15):
            with self.block("with torch.no_grad():"):
                self.emit(
                    self.pick(
                        ["table.lerp_(net.a.weight, 0.1)", "gain.mul_(0.99)", "total.copy_(net.b(x)[0])"]
                    )
                )

    def module_hooks(self):
        hooks = ["net.a.register_forward_pre_hook(lambda module, given: (given[0] * 0.9,))"]
        hooks += ["gain.register_hook(lambda grad: grad * 0.9)"]
        if not self.pure:
            hooks += [
                "net.b.register_forward_hook(lambda module, given, out: see('forward', out.detach()))",
                "net.block[0].register_full_backward_hook(lambda _, given, out: see('backward', out[0]))",
                "net.a.weight.register_post_accumulate_grad_hook(lambda w: see('summed', w.grad.clone()))",
                "net.c.weight.register_hook(lambda grad: see('weight', grad))",
            ]
        return [hook for hook in hooks if self.chance(0.1)]

    def program(self):
        zero = self.pick(["optimizer.zero_grad()"] * 3 + ["optimizer.zero_grad(set_to_none=False)"])
        accumulates = not self.pure and self.chance(0.2)
        zeroes_first = not accumulates and self.chance(0.5)
        self.emit(*([] if self.pure else ["state['calls'] += 1", "retained = []"]), *[zero] * zeroes_first)
        self.assign(self.expression(_WRITABLE[:4]), writable=True)
        self.statements(self.random.randint(2, 9))
        self.backward()
        if not self.pure:
            self.see("[each.grad for each in retained]")
        if accumulates:
            with self.block("if state['calls'] % 2 == 0:"):
                self.update([zero])
        else:
            self.update([zero] * (not zeroes_first))
        self.emit(f"return loss.detach(), {self.variable()}.detach()")
        source = [_SETUP.format(seed=self.seed, optimizer=self.pick(_OPTIMIZERS)), *self.module_hooks()]
        source += [
            "def step(x, y, tag):",
            *self.lines,
            "def between(call, x):",
            "    global table, optimizer",
        ]
        for _ in range(self.pick([0, 0, 1, 1, 2, 3])):
            source += [
                f"    if call == {self.random.randint(3, CALLS - 2)}:",
                f"        {self.pick(_OUTSIDE)}",
            ]
        sizes = self.pick([[3]] * 6 + [[3, 3, 3, 5], [2, 3, 4]])
        rows = tuple(self.random.choices(sizes, k=CALLS))
        return Program("\n".join(source) + "\n", rows, self.autocast, self.pure or self.chance(0.1))
