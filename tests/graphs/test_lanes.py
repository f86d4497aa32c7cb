"""The edges that lanes give a graph, against all pairs of its ops."""

import random
from itertools import combinations

import pytest

from cgtop.core.graphs.branching.lanes import Lanes, Uses, hazards, note
from cgtop.core.graphs.branching.wiring import bypassing, one_chain


def ancestors_of(edges, nodes):
    found = {}
    for node in nodes:
        parents = [first for first, second in edges if second == node]
        found[node] = set(parents).union(*(found[each] for each in parents))
    return found


@pytest.mark.parametrize("seed", range(20))
def test_ops_that_conflict_are_ordered_and_memory_is_reused_only_after_its_last_use(seed):
    choose, lanes, edges, ops = random.Random(seed), Lanes(4, ()), {}, []
    memory = [Uses(0, choose.randrange(4), None) for _ in range(12)]
    for node in range(80):
        reads, writes = choose.sample(memory, 2), choose.sample(memory, choose.randrange(2))
        if is_barrier := choose.random() < 0.05:
            before, mark = lanes.ends(), lanes.barrier((node,))
        else:
            after = hazards(reads, writes)
            lane = lanes.choose(after, choose.choice([1, 2, 4, 4]))
            before, mark = lanes.wait(lane, after).nodes, lanes.ran(lane, (node,), choose.uniform(1, 3))
        note(mark, reads, writes)
        edges.update({(each, node): 0 for each in before})
        ops.append((set(memory if is_barrier else reads + writes), set(memory if is_barrier else writes)))
        ancestors = ancestors_of(edges, range(node + 1))
        for each in filter(lanes.may_reuse, memory):
            tail = lanes.tails[each.owner].nodes
            users = {number for number, (used, _) in enumerate(ops) if each in used}
            assert users <= set(tail).union(*(ancestors[one] for one in tail))
    side_by_side = [(a, b) for a, b in combinations(range(80), 2) if a not in ancestors[b]]
    assert len(side_by_side) > 20
    assert not [(a, b) for a, b in side_by_side if ops[a][0] & ops[b][1] or ops[a][1] & ops[b][0]]


@pytest.mark.parametrize("seed", range(5))
def test_rewiring_keeps_every_order(seed):
    choose, nodes = random.Random(seed), range(30)
    edges = {pair: 0 for pair in combinations(nodes, 2) if choose.random() < 0.1}
    before, dropped = ancestors_of(edges, nodes), set(choose.sample(nodes, 10))
    kept = [each for each in nodes if each not in dropped]
    assert ancestors_of(bypassing(dropped, edges), kept) == {each: before[each] - dropped for each in kept}
    chain = list(one_chain(choose.sample(nodes, 30), edges))
    order = [chain[0][0], *(second for _, second in chain)]
    assert sorted(order) == list(nodes) and all(order.index(a) < order.index(b) for a, b in edges)
