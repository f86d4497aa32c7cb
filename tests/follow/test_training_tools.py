"""What training scripts are built from, inside a step whose Python keeps running."""

import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from no_sync import no_sync
from own_loops import batches, both_ways, network, update
from torch.optim import lr_scheduler


def test_a_scaler_with_clipping_and_accumulation_adds_no_wait(device):
    def script(wrap):
        model, calls = network(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=3)

        @wrap
        def step(x, y):
            calls.append(None)
            scaler.scale(F.mse_loss(model(x), y) / 2).backward()
            if len(calls) % 2 == 0:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        for index, (x, y) in enumerate(batches(device, 40)):
            y = y * torch.inf if index == 33 else y
            with no_sync() if device == "cuda" and hasattr(step, "stats") and index >= 30 else nullcontext():
                step(x, y)
        return model.state_dict(), scaler.get_scale()

    assert both_ways(script, device).followed >= 26


class Sawtooth(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base / (1 + self.last_epoch % 4) for base in self.base_lrs]


SCHEDULERS = {
    "own": Sawtooth,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle, with momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 20),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_may_step_inside(device, name):
    def script(wrap):
        model = network(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=0.01)
        scheduler = SCHEDULERS[name](optimizer)

        @wrap
        def step(x, y):
            update(model, optimizer, x, y)
            scheduler.step(*[x[0, 0]] * (name == "plateau"))
            return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]

        return [step(x, y) for x, y in batches(device, 16)], model.state_dict()

    assert both_ways(script, device).followed >= 7


def test_a_scheduler_may_be_made_inside_the_step(device):
    def script(wrap):
        model, schedulers = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            if not schedulers:
                schedulers.append(lr_scheduler.ExponentialLR(optimizer, 0.9))
            update(model, optimizer, x, y)
            schedulers[0].step()

        for x, y in batches(device, 10):
            step(x, y)
        return model.state_dict()

    assert both_ways(script, device).followed


def test_two_optimizers_that_are_replaced_inside_the_step(device):
    def script(wrap):
        model, optimizers, calls = network(device), [], []

        @wrap
        def step(x, y):
            if len(calls) % 8 == 0:
                optimizers[:] = [
                    torch.optim.Adam(model[0].parameters(), 0.02, eps=0.01),
                    torch.optim.SGD(model[3].parameters(), 0.1, momentum=0.5),
                ]
            calls.append(None)
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()

        for x, y in batches(device, 24):
            step(x, y)
        return model.state_dict()

    assert both_ways(script, device).followed >= 8


def test_accelerates_wrappers(device):
    accelerate = pytest.importorskip("accelerate")

    def script(wrap):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
        model = network(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

        @wrap
        def step(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return loss.detach()

        return [step(x, y) for x, y in batches(device, 24)], model.state_dict(), scheduler.get_last_lr()

    assert both_ways(script, device).followed >= 14


def swish(x):
    return x * x.sigmoid()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("kind", ["compiled", "scripted"])
def test_a_part_that_cannot_be_followed_inside_runs_between_two_graphs(device, kind):
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph

    if kind != "compiled" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")

    def script(wrap):
        torch.compiler.reset()
        part = torch.compile(swish, backend=backend) if kind == "compiled" else torch.jit.script(swish)
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(lambda x, y: update(lambda x: model[2:](part(model[:2](x))), optimizer, x, y).item())
        with torch.jit.optimized_execution(False):  # or its own first calls would round differently
            return [step(x, y) for x, y in batches(device, 14)], model.state_dict()

    assert both_ways(script, device).followed >= 6
    assert len(compilations) == (2 if kind == "compiled" else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_drops_the_same_weights_in_backward(device, dtype):
    def script(wrap):
        torch.manual_seed(0)
        weight, grads = torch.randn(2, 2, 8, 16, device=device, dtype=dtype, requires_grad=True), []

        @wrap
        def step():
            query = weight * 0.5
            out = F.scaled_dot_product_attention(query, query, weight, dropout_p=0.5)
            grads.extend(torch.autograd.grad(out.float().square().sum(), weight))

        for _ in range(16):
            step()
        return grads

    assert both_ways(script, device, loose=dtype is torch.bfloat16).followed >= 6


def test_a_sealed_call_may_add_to_the_gradients_that_another_has_left(device):
    def script(wrap):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        first = wrap(lambda x, y: F.mse_loss(model(x), y).backward())

        @wrap
        def second(x, y):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

        for x, y in batches(device, 14):
            first(x, y)
            second(-x, -y)
        return model.state_dict()

    assert both_ways(script, device).sealed >= 9


def test_a_sealed_call_gives_back_its_own_state_as_it_is(device):
    def script(wrap):
        total = torch.zeros((), device=device)
        step = wrap(lambda x: (total.add_(x.sum()), total * 2))
        results = [step(x) for x, _ in batches(device, 10)]
        assert all(first is total for first, _ in results)
        return results

    assert both_ways(script, device).sealed >= 6


@pytest.mark.parametrize("launched", [False, True])
def test_a_retained_gradient_is_right_beside_other_results(device, launched):
    def script(wrap):
        model, seen = network(device), []

        @wrap
        def step(x):
            first, second = model(x), model(-x)
            if launched:
                seen.append(first.sum().item())
            second.retain_grad()
            if not launched:
                second[:, 0].mul_(-2)
            (first.sin() * second.cos()).sum().backward()
            seen.append(second.grad)

        for x, _ in batches(device, 12):
            step(x)
        return seen

    stats = both_ways(script, device)
    assert stats.followed >= 4 or not launched


def test_a_callback_of_the_collector_is_no_part_of_a_step():
    phases = []

    def script(wrap):
        model = network("cpu")
        step = wrap(lambda x: ([[] for _ in range(3000)], model(x).detach())[1])
        return [step(x) for x, _ in batches("cpu", 8)]

    gc.callbacks.append(lambda phase, info: phases.append(phase))
    try:
        assert both_ways(script, "cpu").sealed >= 4
    finally:
        gc.callbacks.pop()
    assert phases


@pytest.mark.parametrize(("every", "way"), [(8, "sealed"), (1, "followed")])
def test_a_step_that_calls_train_keeps_its_graph_through_evaluations(device, every, way):
    def script(wrap):
        model = network(device)
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.05), []

        @wrap
        def step(x, y):
            model.train()
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        for index, (x, y) in enumerate(batches(device, 48), 1):
            seen += [step(x, y), model.training]
            if index > 5 and index % every == 0:
                seen.append(model.eval()(x).detach())
        return seen, model.state_dict()

    assert getattr(both_ways(script, device), way) >= (40 if way == "sealed" else 30)


def test_a_tokenizers_output_is_followed_and_its_tensors_alone_are_sealed(device):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenize = transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    def script(wrap, given):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        target = torch.ones(1, 2, device=device)
        step = wrap(lambda batch: update(model, optimizer, batch["input_ids"].float(), target))
        texts = ["a b a b a b", "b b a a b a"] * 6
        return [step(given(tokenize([each], return_tensors="pt").to(device))) for each in texts]

    assert both_ways(lambda wrap: script(wrap, lambda batch: batch), device).followed >= 6
    assert both_ways(lambda wrap: script(wrap, dict), device).sealed >= 6
