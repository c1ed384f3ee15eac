"""Replicas on built jobs: where they part, how far, and what is said to be unexamined."""

import pytest
from findings import find
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_builder import job
from trace_builder import Loop

from buglab.analysis.overview import not_reached, ranks_overview
from buglab.analysis.ranks import replica_distance


@settings(max_examples=20, derandomize=True, deadline=None)
@given(world=st.integers(2, 5), odd=st.integers(0, 4), step=st.integers(1, 6))
def test_replicas_part_at_the_update_where_one_rank_first_clips(world, odd, step):
    def train(loop):
        loop.wrap()
        for number in range(1, 7):
            loop.forward()
            loop.backward()
            if loop.rank == odd % world and number >= step:
                loop.clip()
            loop.step()
            loop.zero_grad()

    run = job(train, world)
    [found] = find(run)
    assert found.rule == "replicas-drift" and odd % world in found.ranks
    assert ranks_overview(run).parted_at == step
    assert [at for at, share in replica_distance(run) if share] == list(range(step, 7))


def test_the_distance_is_a_share_of_the_weights():
    def train(loop):
        loop.wrap()
        loop.lrs[0] = 0.0
        loop.set_weights(2.0 + loop.rank / 2)
        loop.train_steps(1)

    assert replica_distance(job(train, 3)) == [(1, pytest.approx(0.5))]


def test_an_ensemble_is_said_to_be_uncompared():
    def train(loop):
        loop.set_weights(1.0 + loop.rank)
        loop.train_steps(5)

    run = job(train)
    assert (replica_distance(run), ranks_overview(run).uncompared) == ([], 2)
    assert sum("not compared" in gap for gap in not_reached(run)) == 2


def test_a_lone_process_is_rank_0():
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward()
        loop.step()
    assert [found.ranks for found in find(loop.run())] == [(0,)]
    assert ranks_overview(loop.run()) is None
