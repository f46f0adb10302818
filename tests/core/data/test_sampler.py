import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.data.sampler import Remainder, seeded_permutation, validation_batches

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
    order, ranks = registry.find(name).benchmark().order, sum(nodes)
    batching = Batching(ranks, size, accumulation)
    count = order.fitting(count, batching)
    deal, seen, steps = seeded_permutation(count, 0, 3), [], set()
    for first, last in itertools.pairwise(np.cumsum([0, *nodes])):
        own = order.confined(deal, range(first, last), ranks) if staged else order
        own = own.balanced(np.arange(count) % 7, batching) if size % 2 else own
        share = {index for rank in range(first, last) for index in deal[rank::ranks]}
        for rank in range(first, last):
            batches = own.batches(count, batching, rank, epoch=2, seed=9)
            steps.add(len(batches))
            seen += itertools.chain(*batches)
            assert not staged or share.issuperset(itertools.chain(*batches))
    assert len(steps) == 1
    assert (
        len(set(seen)) == len(seen) == (count - count % (ranks * size) if order.remainder is Remainder.CARRY else count)
    )


@given(st.integers(1, 50), SMALL, st.integers(1, 12))
def test_validation_counts_every_sample_once(count, size, ranks):
    batches = [batch for rank in range(ranks) for batch in validation_batches(count, size, rank, ranks)]
    assert sorted(itertools.chain(*batches)) == list(range(count))


def test_the_order_follows_the_epoch_and_the_seed():
    orders = {tuple(seeded_permutation(50, epoch, seed)) for epoch in (0, 1) for seed in (0, 1, 2**62)}
    assert len(orders) == 6
