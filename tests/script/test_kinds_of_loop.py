"""What whole scripts do round their model, and a step function seldom does."""

import pytest

from cgtop.core.protocol import events as ev


def test_augmentations_that_differ_on_each_step_share_the_models_graph(same_as_plain):
    heard = same_as_plain(
        """
        model = nn.Sequential(model, *[nn.Linear(4, 4).to(device) for _ in range(10)])
        for i in range(80):
            x, y = batch()
            for _ in range(np.random.randint(4)):
                x = [x.flip(0), x.roll(1, 0), x * float(np.random.rand())][np.random.randint(3)]
            first = np.random.randint(1, 8)
            x = x + 1
            x[:, first:] = x.flip(0)[:, :-first]
            opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()
            seen.append(loss.item())
        """,
        replayed=0.6,
    )
    assert heard.modes[8:22].count("g") >= 12


@pytest.mark.parametrize("index", ["order[:12]", "torch.from_numpy(order)[:12].clone()"])
def test_an_index_from_the_host_does_not_split_the_graph(same_as_plain, index):
    heard = same_as_plain(f"""
        (xs, ys), order = batch(40), np.arange(40)
        for i in range(30):
            np.random.shuffle(order)
            out, index = model((xs * 2)[{index}]), {index}
            targets = ys[index, :]
            np.random.shuffle(order)
            opt.zero_grad(); loss = F.mse_loss(out, targets); loss.backward(); opt.step()
            seen.append(loss.item())
    """)
    assert not [each for each in heard.state.findings if "Indexing" in each.message]


RECURRENT = """
model = nn.LSTM(8, 4, 3, dropout=0.4).to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.5)
for i in range(40):
    x, y = batch()
    out = model(x * 2)[0]
    if i == 25: {}
    opt.zero_grad(); loss = F.mse_loss(out + model(x)[0], y); loss.backward(); opt.step()
    seen.append(out.detach())
"""


def test_a_recurrent_network_with_dropout_is_one_graph(same_as_plain):
    heard = same_as_plain(RECURRENT.format("pass"), replayed=0.8)
    assert [each.message for each in heard.state.findings] == []
    assert heard.of(ev.Captured)


@pytest.mark.parametrize("seeding", ["torch.manual_seed(5)", "torch.random.fork_rng()(lambda: None)()"])
def test_seeding_in_mid_run_reaches_a_recurrent_networks_dropout(same_as_plain, seeding):
    same_as_plain(RECURRENT.format(seeding), replayed=0.4)


def test_each_folds_model_is_freed(same_as_plain):
    same_as_plain("""
        import gc, weakref
        folds = []
        for fold in range(3):
            model = net().to(device)
            opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
            folds.append(weakref.ref(model[0].weight))
            for i in range(20):
                x, y = batch()
                opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()
            gc.collect()
            seen.append([each() is None for each in folds])
    """)


def test_emptying_the_cache_frees_a_model_only_once_it_is_dropped(same_as_plain):
    heard = same_as_plain("""
        import gc, weakref
        def epoch(model, opt):
            for i in range(10):
                x, y = batch()
                opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
        first = net().to(device)
        weight, its = weakref.ref(first[0].weight), torch.optim.SGD(first.parameters(), lr=0.1)
        for _ in range(6):
            epoch(first, its)
            torch.cuda.empty_cache()
        del first, its
        gc.collect(); torch.cuda.empty_cache()
        seen.append(weight() is None)
    """)
    assert heard.scope["seen"] == [True]
    assert heard.modes[20:].count("g") >= 36


MODE = """
class Damping(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            seen.append(len(seen))
            args = args[0] * 0.9, *args[1:]
        return func(*args, **kwargs or {})
model = nn.Sequential(model, *[nn.Linear(4, 4).to(device) for _ in range(6)])
def step():
    x, y = batch()
    opt.zero_grad(); F.mse_loss(model(x) + torch.ones(4).to(device), y).backward(); opt.step()
"""


@pytest.mark.parametrize("block", ["torch.device(device)", "Damping()"])
@pytest.mark.parametrize(
    "loop",
    [
        "with {}:\n for i in range(45): step()\nfor i in range(5): step()",
        "for i in range(50):\n with {}: step()",
        "for i in range(40): step()\nwith {}:\n for i in range(10): step()",
    ],
    ids=["first", "each", "late"],
)
def test_a_function_mode_round_several_steps(same_as_plain, block, loop):
    assert same_as_plain(MODE + loop.format(block), replayed=0.5).state.totals.step == 50


def test_inputs_that_are_tuned_in_turn_all_count(same_as_plain):
    heard = same_as_plain("""
        for _ in range(3):
            x, y = batch()
            tuner = torch.optim.Adam([x.requires_grad_()], lr=0.1)
            for i in range(20):
                tuner.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); tuner.step()
                seen.append(loss.item())
    """)
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])
