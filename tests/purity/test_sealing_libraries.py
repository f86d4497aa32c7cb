"""Stock models and ordinary ways of training must seal, and their settings must be guarded."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.mutation_guard import GenerationTracker
from torch.utils.checkpoint import checkpoint

from cgtop.core import cond
from cgtop.core.purity.sealing import Guard, Watcher
from cgtop.core.workloads import GPT


def verdict(fn, *args, device="cpu", **kwargs):
    watcher = Watcher(fn, device=device)
    for _ in range(3):
        _, found = watcher(args, kwargs)
        if isinstance(found, Guard) or found[0].kind != "unsettled":
            break
    return found


def sealed(fn, *args, **kwargs):
    found = verdict(fn, *args, **kwargs)
    assert isinstance(found, Guard), "\n".join(map(str, found))
    assert found.changed() == ""
    return found


def training_step(model, loss_of, device="cpu", autocast=True):
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device)

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of(*batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def first(output):
    return output if isinstance(output, torch.Tensor) else first(output[0])


def seals_both_ways(model, *args, device="cpu", autocast=False, **kwargs):
    step = training_step(model, lambda *a: first(model(*a, **kwargs)).float().mean(), device, autocast)
    guards = sealed(step, *args, device=device), sealed(model._call_impl, *args, device=device, **kwargs)
    step(*args)
    for guard in guards:
        assert guard.changed() == ""
        assert {id(p) for p in model.parameters()} <= {id(t) for t in guard.tensors}
    assert len(guards[0].optimizers) == len(guards[0].scalers) == 1
    model.eval()
    assert all("training" in guard.changed() for guard in guards)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor = 2
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor + 0 * ctx.saved_tensors[0]


class Around(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.inner, self.how = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), how

    def forward(self, x):
        return self.how(self.inner, x)


def hooked():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].register_forward_hook(lambda module, args, out: out * 2)
    model[1].register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return model


def with_activation_hook(inner, x):
    out = inner(x)
    out.register_hook(lambda gradient: gradient * 2)
    return out


def sampled(inner, x):
    out, kinds = inner(x), torch.distributions
    normal = kinds.Normal(out, out.exp(), validate_args=False)
    choice = kinds.Categorical(logits=out, validate_args=False)
    prior = kinds.Normal(torch.zeros_like(out), 1.0, validate_args=False)
    spread = kinds.kl_divergence(normal, prior).sum()
    return (
        normal.log_prob(normal.rsample()).sum() + choice.log_prob(choice.sample()) + choice.entropy() + spread
    )


def second_order(inner, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(inner(x).tanh().sum(), x, create_graph=True)[0]


LAYERS = {
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm1d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm1d(4),
        nn.MaxPool1d(2),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose1d(4, 4, 1),
        nn.RMSNorm(8),
        nn.AdaptiveAvgPool1d(2),
        nn.Flatten(),
        nn.LazyLinear(2),
    ),
    "lstm": lambda: nn.LSTM(8, 8, 2, dropout=0.1),
    "gru": lambda: nn.GRU(8, 8, bidirectional=True),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(8, 8)),
    "checkpoint": lambda: Around(lambda inner, x: checkpoint(inner, x, use_reentrant=False)),
    "reentrant": lambda: Around(lambda inner, x: checkpoint(inner, inner(x), use_reentrant=True)),
    "function": lambda: Around(lambda inner, x: Doubled.apply(inner(x))),
    "einsum": lambda: Around(lambda inner, x: torch.einsum("abc,abd->cd", inner(x), 1 - x**2).norm()),
    "hooks": hooked,
    "activation_hook": lambda: Around(with_activation_hook),
    "distributions": lambda: Around(sampled),
    "second_order": lambda: Around(second_order),
    "cond": lambda: Around(lambda inner, x: inner(cond(x.sum() > 0, lambda: x * 2, lambda: x - 1))),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.Dropout())),
}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_seal(name, device):
    model, x = LAYERS[name]().to(device), torch.randn(2, 3, 8, device=device)
    model(x)
    seals_both_ways(model, x, device=device)


def test_a_whole_transformer_seals(device):
    x = torch.randn(2, 3, 8, device=device)
    seals_both_ways(nn.Transformer(8, 2, 1, 1, 8, batch_first=True).to(device), x, x, device=device)


def test_the_demo_seals_under_autocast(device):
    tokens = torch.randint(9, (2, 8), device=device)
    seals_both_ways(GPT(width=8, depth=1, context=8).to(device), tokens, device=device, autocast=True)


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, name.split("For")[0].split("LMHead")[0] + "Config")
    return getattr(transformers, name)(config(intermediate_size=8, **sizes))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
def test_transformers_models_seal(name):
    # BERT makes a loss module in each call. After any compile, that leads to Dynamo's list of all modules.
    GenerationTracker.clear()
    gc.collect()
    model, tokens = language_model(name), torch.randint(16, (2, 4))
    seals_both_ways(model, tokens, labels=tokens, attention_mask=torch.ones_like(tokens))
    guard = sealed(model._call_impl, tokens)
    model.config.output_hidden_states = True
    assert "output_hidden_states" in guard.changed()


def test_lora_seals():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model("LlamaForCausalLM"), peft.LoraConfig(task_type="CAUSAL_LM"))
    tokens = torch.randint(16, (2, 4))
    seals_both_ways(model, tokens, labels=tokens)
    guard = sealed(model._call_impl, tokens)
    with model.disable_adapter():
        assert guard.changed()


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "efficientnet_b0", "swin_t"])
def test_torchvision_models_seal(name):
    seals_both_ways(pytest.importorskip("torchvision").models.get_model(name), torch.randn(2, 3, 32, 32))


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet", "test_resnet"])
def test_timm_models_seal(name):
    model = pytest.importorskip("timm").create_model(name, drop_path_rate=0.1)
    seals_both_ways(model, torch.randn(2, 3, 160, 160))


def test_compiled_code_seals_and_what_it_was_compiled_from_is_guarded():
    model, weights = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), {"loss": 1.0}
    compiled = torch.compile(model, backend="aot_eager")

    def weighed(out):
        return out.mean() * weights["loss"]

    loss_of = torch.compile(lambda out: weighed(out), backend="aot_eager")
    guard = sealed(training_step(model, lambda x: loss_of(compiled(x))), torch.randn(2, 8))
    weights["loss"] = 2.0
    assert guard.changed() == "`weights['loss']` changed from 1.0 to 2.0"
    weights["loss"] = 1.0
    model[1].p = 0.1
    assert "p` changed from 0.5 to 0.1" in guard.changed()


def test_side_effects_that_dynamo_replays_count_against():
    kept = []

    @torch.compile(backend="aot_eager")
    def keeps(x):
        kept.append(x * 2)
        return x + 1

    assert "changes" in [one.kind for one in verdict(keeps, torch.ones(2))]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_seals_and_no_sync_is_guarded(one_rank):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    guard = sealed(training_step(model, lambda x: model(x).mean()), torch.randn(2, 8))
    with model.no_sync():
        assert "require_backward_grad_sync" in guard.changed()


def test_fsdp_seals_and_gradient_sync_is_guarded(one_rank):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    guard = sealed(step, torch.randn(2, 8))
    step(torch.randn(2, 8))
    assert guard.changed() == ""
    model.set_requires_gradient_sync(False)
    assert "reduce_grads" in guard.changed()


@pytest.mark.gpu
def test_a_triton_launch_seals():
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def double(values, size: tl.constexpr):
        at = values + tl.arange(0, size)
        tl.store(at, tl.load(at) * 2)

    def launch(x):
        double[lambda meta: (triton.cdiv(len(x), meta["size"]),)](x, size=16)

    sealed(launch, torch.ones(16, device="cuda"), device="cuda")
