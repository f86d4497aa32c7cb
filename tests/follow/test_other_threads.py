"""Another thread works while a step is in its middle, whether that is watched, recorded or followed."""

import builtins
import logging
import queue
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from own_loops import batches, both_ways, network

CALLS = 14


def train(wrap, device, work):
    """Gives what `work(hidden)` gave in the other thread, in each call."""
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ThreadPoolExecutor(1) as pool:

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            hidden = model[:3](x)
            answer = pool.submit(work, hidden.detach()).result()
            F.mse_loss(model[3](hidden), y).backward()
            optimizer.step()
            return answer

        return [step(x, y) for x, y in batches(device, CALLS)], model.state_dict()


def test_it_logs_prints_draws_and_takes_from_a_queue_once_a_step(device, capsys, caplog):
    originals = builtins.print, builtins.open, random.random, torch.Tensor.item

    def script(wrap):
        random.seed(0), np.random.seed(0)
        waiting, own, constant = (
            queue.SimpleQueue(),
            torch.Generator().manual_seed(0),
            torch.ones((), device=device),
        )
        for number in range(CALLS + 1):
            waiting.put(number)

        def work(hidden):
            assert (builtins.print, builtins.open, random.random, torch.Tensor.item) == originals
            print(number := waiting.get_nowait())
            logging.getLogger("worker").warning("%d", number)
            return number, random.random(), np.random.rand(), torch.rand(1, generator=own), constant.item()

        return train(wrap, device, work), waiting.qsize()

    assert both_ways(script, device).followed >= 6
    numbers = [str(number) for number in range(CALLS)] * 2
    assert capsys.readouterr().out.split() == numbers
    assert [record.message for record in caplog.records if record.name == "worker"] == numbers


def test_it_draws_from_the_generator_that_the_step_uses(device):
    work = lambda hidden: torch.rand(2, device=device).tolist()  # noqa: E731
    assert both_ways(lambda wrap: train(wrap, device, work), device).followed >= 6


def test_it_reads_a_tensor_that_the_step_has_just_made():
    assert both_ways(lambda wrap: train(wrap, "cpu", lambda hidden: hidden.tolist()), "cpu").followed >= 6
