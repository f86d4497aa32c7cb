from collections import Counter

from program_runs import compare

ONCE_WRONG = (1487, 2419, 4677, 9562, 14353, 18040)


def test_random_programs_observe_what_they_do_in_plain_pytorch(device):
    """`tests/benchmarks/random_programs.py SEED 1 --show` prints a program."""
    results = {seed: compare(seed, device) for seed in (*range(16), *ONCE_WRONG * (device == "cpu"))}
    assert {seed: each.difference for seed, each in results.items() if each.difference} == {}
    ways = Counter(each.way for each in results.values())
    assert ways["sealed"] >= 1 and ways["followed"] >= 8, ways
