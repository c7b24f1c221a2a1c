import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadytrain.core.data.sampler import Position, Samples, StepPlan, deal_to_rank, split_step
from steadytrain.diffusion.data.buckets import group_by_bucket

bucket_lists = st.lists(st.integers(0, 3), min_size=1, max_size=40)
seeds, sizes = st.integers(-5, 2**40), st.integers(1, 9)


class Bucketed(Samples):
    def __init__(self, buckets):
        self.buckets = np.array(buckets)

    def __len__(self):
        return len(self.buckets)

    def name(self, index):
        return str(index)

    def batch(self, draws):
        return draws

    def shape(self, index):
        return self.buckets[index]

    def weight(self, index):
        return 1 + index

    def arrange(self, order, step_size, rng):
        return group_by_bucket(order, self.buckets, step_size, rng)


def take(plan, count, start=None):
    return list(itertools.islice(plan.steps_from(start or Position()), count))


@given(bucket_lists, seeds, sizes)
def test_each_epoch_shows_every_sample_once_with_new_randomness(buckets, seed, step_size):
    plan = StepPlan(Bucketed(buckets), seed, step_size)
    draws = [draw for step, _ in take(plan, 2 * plan.steps_per_epoch) for draw in step]

    for epoch in (draws[: len(buckets)], draws[len(buckets) :]):
        assert sorted(draw.sample for draw in epoch) == list(range(len(buckets)))
    assert len({draw.seed for draw in draws}) == len(draws)


@given(bucket_lists, seeds, sizes, st.integers(1, 20))
def test_starting_from_any_position_continues_the_sequence(buckets, seed, step_size, done):
    plan = StepPlan(Bucketed(buckets), seed, step_size)
    steps = take(plan, done + 5)

    assert steps[done - 1][1] == plan.position_after(done)
    assert take(plan, 5, steps[done - 1][1]) == steps[done:]
    assert plan.steps_between(plan.position_after(done), epochs=25) == 25 * plan.steps_per_epoch - done


@given(bucket_lists, seeds, sizes, sizes, st.integers(1, 4))
def test_any_split_of_a_step_gives_its_weighted_mean(buckets, seed, step_size, batch_size, ranks):
    samples = Bucketed(buckets)
    ((draws, _),) = take(StepPlan(samples, seed, step_size), 1)
    dealt = [deal_to_rank(split_step(samples, draws, batch_size), rank, ranks) for rank in range(ranks)]
    parts = [part for mine in dealt for part in mine]

    def mean(some):
        return np.average([draw.seed % 100 for draw in some], weights=[1 + draw.sample for draw in some])

    assert len({len(mine) for mine in dealt}) == 1
    assert sorted(draw for part in parts if part.share for draw in part.draws) == sorted(draws)
    assert all(len(part.draws) <= batch_size and len({buckets[d.sample] for d in part.draws}) == 1 for part in parts)
    assert sum(part.share * mean(part.draws) for part in parts) == pytest.approx(mean(draws))


@given(bucket_lists, seeds, sizes)
def test_buckets_mix_only_where_one_runs_out(buckets, seed, step_size):
    plan = StepPlan(Bucketed(buckets), seed, step_size)
    mixed = [step for step, _ in take(plan, plan.steps_per_epoch) if len({buckets[d.sample] for d in step}) > 1]

    assert len(mixed) < len(set(buckets))


def test_the_order_for_a_seed_is_frozen_so_that_old_checkpoints_resume_exactly():
    ((draws, _),) = take(StepPlan(Bucketed([0] * 6), seed=1, step_size=6), 1)

    assert ([draw.sample for draw in draws], draws[0].seed) == ([2, 1, 5, 3, 4, 0], 5806193839267297419)
