"""Models from libraries, and torch's wrappers, give no false error and are left as they were."""

import pytest
import torch
import torch.distributed as dist
from case_base import Base, batches
from doctoring import Patient, errors, seed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.net(x), y)


class LanguageModel(Classifier):
    def forward(self, tokens, mask):
        return self.net(tokens, attention_mask=mask, labels=tokens).loss


def test_resnet(device):
    models = pytest.importorskip("torchvision.models")
    data = [(torch.randn(2, 3, 32, 32), torch.tensor([0, 1]))]
    assert not Patient(Classifier(models.resnet18(num_classes=2)), data, device).diagnose()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gpt2(device, checkpointed):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=8, vocab_size=32)
    net = transformers.GPT2LMHeadModel(config).train()
    if checkpointed:
        net.gradient_checkpointing_enable()
    data = [(torch.randint(32, (2, 8)), torch.ones(2, 8, dtype=torch.long))]
    assert not errors(Patient(LanguageModel(net), data, device).diagnose())


class Attention(Base):
    def __init__(self, dtype, dropout, masked):
        super().__init__()
        self.wide, self.dtype, self.dropout, self.masked = nn.Linear(8, 64), dtype, dropout, masked

    def forward(self, x, y):
        h = self.wide(x)[None, None].to(self.dtype)
        mask = torch.ones(16, 16, dtype=torch.bool, device=x.device).tril() if self.masked else None
        h = nn.functional.scaled_dot_product_attention(h, h, h, mask, self.dropout)
        return self.loss(h[0, 0, :, :8].float(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cudas_attention_kernels(dtype, dropout, masked):
    assert not Patient(Attention(dtype, dropout, masked), batches(), "cuda").diagnose()


class Plain(Base):
    def forward(self, x, y):
        return self.loss(x, y)


@pytest.mark.parametrize("how", ["module", "method", "function"])
def test_a_compiled_model_stays_compiled(device, how):
    runs, compilations = [], []

    def backend(graph, inputs):
        compilations.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    model = Plain()
    if how == "module":
        model = torch.compile(model, backend=backend)
    elif how == "method":
        model.compile(backend=backend)
    else:
        model.loss = torch.compile(model.loss, backend=backend)
    patient = Patient(model, batches(), device)
    assert not patient.diagnose()
    patient.train(2)
    assert (len(compilations), len(runs)) == (1, 5)


@pytest.fixture(scope="session")
def old_groups():
    """DTensor's thread-local caches outlive a group. If they alone held it, a loader worker forked from
    another thread would free it, and crash joining threads that it lacks."""
    return []


@pytest.fixture
def group(device, tmp_path, old_groups):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=0, world_size=1)
    old_groups.append(dist.group.WORLD)
    yield
    dist.destroy_process_group()


class Late(Base):
    """Far in the future it raises in the middle of the forward pass, and so does a probe."""

    def forward(self, x, y):
        self.calls += 1
        h = self.net[0](x)
        assert self.calls < 1000
        if self.calls == 5000:
            h = h + 1
        return (self.net[2](h) - y).square().mean()


def sharded(model, device):
    mesh = init_device_mesh(device, (1,))
    for module in (model.net[0], model.net[2], model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize(
    "wrap", [lambda model, device: DistributedDataParallel(model), sharded], ids=["ddp", "fsdp"]
)
def test_a_parallel_model_trains_on_as_if_it_had_not_been_probed(device, wrap):
    def run(examined):
        seed()
        patient = Patient(wrap(Late().to(device), device), batches(), device).train(11, watched=examined)
        assert not (examined and errors(patient.examine()))
        return patient.train(4).losses

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
