"""Makes a race between a graph's branches happen for certain."""

import random

from cgtop.core.graphs.branching import plan
from cgtop.core.graphs.branching.wiring import Wiring, one_chain


def in_hostile_order(monkeypatch, seed=None):
    """Each graph runs in a row: its latest nodes first wherever the edges allow, or with `seed` at random.

    Gives a list that says of each graph whether it had branches.
    """
    finish, branched = plan.finish, []

    def reordered(graph, spreader, timed):
        finish(graph, spreader, False)
        wiring = Wiring(graph.raw_cuda_graph())
        branched.append(not wiring.is_chain)
        nodes = wiring.nodes[::-1]
        if seed is not None:
            random.Random(seed).shuffle(nodes)
        if wiring.editable:
            wiring.connect(one_chain(nodes, wiring.edges))

    monkeypatch.setattr(plan, "finish", reordered)
    return branched
