import itertools
import random
from concurrent.futures import Future

import pytest

from buglab.orderings.orders import proven_prefix, search
from buglab.trace.model import Outcome, Trace

SLOTS = ["train.py:9", "train.py:10", "train.py:11"]


def at_once(order):
    future = Future()
    future.set_result(Trace())
    return future


@pytest.mark.parametrize("seed", range(10))
def test_every_order_belongs_to_one_run_that_fails_where_it_would(seed):
    chance = random.Random(seed)
    fatal = {p for k in range(1, 5) for p in itertools.permutations(range(5), k)}
    fatal = {prefix for prefix in sorted(fatal) if chance.random() < 0.3}

    def fails_at(order, trace=None):
        return next((k for k in range(1, 5) if order[:k] in fatal), None)

    leaves = [leaf for leaf, _ in search(5, at_once, fails_at)]
    covered = [order for leaf in leaves for order in leaf.orders()]
    assert sorted(covered) == list(itertools.permutations(range(5)))
    assert sum(leaf.size for leaf in leaves) == 120
    assert len(leaves) == len({order[: fails_at(order)] for order in covered})


@pytest.mark.parametrize(
    ("status", "error", "begun", "repeats", "prefix"),
    [
        ("raised", "RuntimeError", SLOTS[:2], True, 2),
        ("raised", "RuntimeError", SLOTS[:2], False, None),
        ("raised", "UnboundLocalError", SLOTS[:1], False, 1),
        ("raised", "SyntaxError", [], True, None),
        ("raised", "RuntimeError", SLOTS[1:], True, None),
        ("timeout", "", SLOTS[:1], True, None),
        ("finished", "", SLOTS[:1], True, None),
    ],
)
def test_only_an_exception_that_must_recur_proves_anything(status, error, begun, repeats, prefix):
    trace = Trace(outcome=Outcome(status, error), witnessed=sorted(begun))
    assert proven_prefix(trace, SLOTS, repeats) == prefix
