import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.data.sampler import (
    Remainder,
    Sampler,
    WeightedSampler,
    fixed_placement,
    seeded_permutation,
    validation_share,
)

SMALL = st.integers(1, 5)


@given(
    st.sampled_from(["cosmoflow", "deepcam", "oc20"]),
    st.integers(1, 200),
    st.lists(SMALL, min_size=1, max_size=4),
    SMALL,
    SMALL,
    st.booleans(),
)
def test_an_epoch_sees_no_sample_twice_and_drops_only_what_its_benchmark_allows(
    name, count, nodes, size, accumulation, staged
):
    sampler, ranks = registry.find(name).benchmark().sampler, sum(nodes)
    batching = Batching(ranks, size, accumulation)
    count = sampler.fitting(count, batching)
    placement, seen, steps = fixed_placement(count, 3), [], set()
    for first, last in itertools.pairwise(np.cumsum([0, *nodes])):
        own = sampler.confined(placement, range(first, last)) if staged else sampler
        own = own.balanced(np.arange(count) % 7) if size % 2 else own
        share = {index for rank in range(first, last) for index in placement[rank::ranks]}
        for rank in range(first, last):
            batches = list(own.shard(count, batching, rank, epoch=2, seed=9))
            steps.add(len(batches))
            indices = np.concatenate(batches)[:, 0].tolist()
            seen += indices
            assert not staged or share.issuperset(indices)
    assert len(steps) == 1
    dropped = count % (ranks * size) if sampler.remainder is Remainder.CARRY else 0
    assert len(set(seen)) == len(seen) == count - dropped


@given(st.integers(1, 50), st.integers(1, 12))
def test_validation_counts_every_sample_once(count, ranks):
    shares = [validation_share(count, rank, ranks) for rank in range(ranks)]
    assert sorted(itertools.chain(*shares)) == list(range(count))


def updates(sampler, count, batching):
    """The draws of an epoch, as [update, rank, draw, (index, seed)]."""
    shards = [sampler.shard(count, batching, rank, epoch=1, seed=4).draws[:, :2] for rank in range(batching.ranks)]
    return np.stack([draws.reshape(count // batching.effective, -1, 2) for draws in shards], axis=1)


def test_every_draw_has_its_own_seed_whatever_the_number_of_ranks():
    alone, spread = (updates(Sampler(), 48, batching) for batching in (Batching(1, 12, 1), Batching(3, 2, 2)))
    for one, other in zip(alone, spread, strict=True):
        assert sorted(one.reshape(-1, 2).tolist()) == sorted(other.reshape(-1, 2).tolist())
    later = Sampler().shard(48, Batching(1, 12, 1), 0, epoch=2, seed=4).draws
    assert len({*alone[..., 1].ravel(), *later[:, 1]}) == 96


def test_balancing_keeps_each_updates_samples_and_evens_out_the_ranks():
    batching, sizes = Batching(64, 4, 1), np.random.RandomState(0).gamma(4, size=2560)
    plain, balanced = (updates(sampler, 2560, batching)[..., 0] for sampler in (Sampler(), Sampler().balanced(sizes)))
    assert np.array_equal(np.sort(plain.reshape(10, -1)), np.sort(balanced.reshape(10, -1)))
    before, after = (sizes[chosen].sum(2).mean() / sizes[chosen].sum(2).max(1).mean() for chosen in (plain, balanced))
    assert before < 0.65 and after > 0.75


def test_a_sampler_may_draw_with_replacement_for_a_period_of_its_own():
    class Periodic(Sampler):
        def epoch_length(self, count):
            return 40

    sampler = Periodic(permutation=lambda count, epoch, seed: np.random.RandomState(epoch).randint(count, size=40))
    shard = sampler.shard(3, Batching(2, 4, 1), rank=1, epoch=0, seed=0)
    assert [len(draws) for draws in shard] == [4] * 5 and set(shard.indices) == {0, 1, 2}


def test_the_order_follows_the_epoch_and_the_seed():
    orders = {tuple(seeded_permutation(50, epoch, seed)) for epoch in (0, 1) for seed in (0, 1, 2**62)}
    assert len(orders) == 6


def drawn(sampler, count, batching, epoch=1):
    """The rows of an epoch, as [update, draw, field]."""
    shards = [sampler.shard(count, batching, rank, epoch, seed=4).draws for rank in range(batching.ranks)]
    return np.stack(shards, axis=1).reshape(-1, batching.effective, 3)


def test_weighted_draws_follow_the_weights_each_with_a_seed_of_its_own():
    weights = np.array([1, 0, 3, 4, 100.0])
    sampler = WeightedSampler(draws=8000).weighted(weights)
    rows = np.concatenate([drawn(sampler, 4, Batching(2, 2, 2), epoch) for epoch in range(2)]).reshape(-1, 3)
    np.testing.assert_allclose(np.bincount(rows[:, 0]) / 16000, weights[:4] / 8, atol=0.015)
    assert len(set(rows[:, 1])) == 16000
    assert sampler.steps(4, Batching(2, 2, 2)) == 2000


def test_an_update_has_the_same_weighted_draws_and_one_choice_however_it_is_spread():
    sampler = WeightedSampler(draws=72, choices=4).weighted(np.arange(1.0, 31))
    alone = drawn(sampler, 30, Batching(1, 12, 1))
    np.testing.assert_array_equal(drawn(sampler, 30, Batching(3, 2, 2)), alone)
    balanced = drawn(sampler.balanced(np.arange(30)), 30, Batching(3, 2, 2))
    assert [sorted(update) for update in balanced.tolist()] == [sorted(update) for update in alone.tolist()]
    choices = np.concatenate([drawn(sampler, 30, Batching(1, 12, 1), epoch=0), alone])[:, :, 2]
    assert (choices == choices[:, :1]).all()
    assert (np.sort(choices[:, 0].reshape(3, 4)) == np.arange(4)).all()


def test_staging_keeps_an_epochs_weighted_draws_and_gives_most_to_the_rank_that_holds_them():
    sampler, batching, placement = WeightedSampler(draws=640), Batching(16, 1, 1), fixed_placement(5000, 0)
    staged = [sampler.confined(placement, [rank]).shard(5000, batching, rank, 1, 4) for rank in range(16)]
    everything = np.concatenate([shard.draws for shard in staged])
    assert sorted(everything.tolist()) == sorted(drawn(sampler, 5000, batching).reshape(-1, 3).tolist())
    assert np.mean([np.isin(shard.indices, placement[rank::16]) for rank, shard in enumerate(staged)]) > 0.9
