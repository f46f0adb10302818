"""Decides which rank draws which sample, with which seed, at which step."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlhpc.core.config.settings import Batching
from mlhpc.core.data.draws import NO_CHOICE, shared_choice
from mlhpc.errors import InputError


def seeded_permutation(count: int, epoch: int, seed: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4)).permutation(count)


class Remainder(enum.Enum):
    """What becomes of the samples that do not fill an epoch's last update."""

    TRAIN = enum.auto()  # they make a smaller update
    REFUSE = enum.auto()  # there may be none
    CARRY = enum.auto()  # an incomplete step is dropped; the gradients of whole steps carry into the next epoch


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's batches for one pass over a split. Iterating gives each batch's rows of `draws`."""

    draws: np.ndarray  # a row per draw, with the fields of `Draw`
    batch_size: int
    steps: int  # the last batches may be short or empty

    @classmethod
    def of(cls, indices: Sequence[int] | np.ndarray, batch_size: int) -> "Shard":
        """Return the shard that takes these samples in order, each with its index as its seed."""
        column = np.asarray(indices, np.int64)
        return cls(_rows(column, column, NO_CHOICE), batch_size, -(-len(column) // batch_size))

    @property
    def indices(self) -> np.ndarray:
        return self.draws[:, 0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.draws[step * self.batch_size : (step + 1) * self.batch_size] for step in range(self.steps))

    @property
    def batch_sizes(self) -> set[int]:
        """Return the batch sizes that occur, except 0."""
        return {min(self.batch_size, len(self.draws)), len(self.draws) % self.batch_size} - {0}

    def between(self, first: int, last: int) -> "Shard":
        """Return the batches from step `first` up to step `last`, which is excluded."""
        last = max(first, min(last, self.steps))
        return Shard(self.draws[first * self.batch_size : last * self.batch_size], self.batch_size, last - first)


@dataclass(frozen=True, eq=False)
class Sampler:
    """Orders an epoch's draws, and hands them to the ranks in turn.

    That puts the same samples into an update however it is spread over ranks and steps. An epoch is the stretch between
    two validations.
    """

    remainder: Remainder = Remainder.TRAIN
    permutation: Callable[[int, int, int], np.ndarray] = seeded_permutation  # of (count, epoch from 0, seed)
    placement: np.ndarray | None = None  # if set, rank r of R holds the samples placement[r::R]
    peers: Sequence[int] | None = None  # the ranks whose samples this one can read too; by default all
    sizes: np.ndarray | None = None  # of all samples, if the ranks' loads are to be balanced

    def confined(self, placement: np.ndarray, peers: Sequence[int]) -> "Sampler":
        """Return a sampler that shuffles, among `peers`, only the samples that `placement` gives them."""
        return dataclasses.replace(self, placement=placement, peers=peers)

    def balanced(self, sizes: np.ndarray) -> "Sampler":
        """Return a sampler that keeps each update's samples, but evens out their sizes over the ranks."""
        return dataclasses.replace(self, sizes=sizes)

    def weighted(self, weights: np.ndarray | None) -> "Sampler":
        """Return a sampler for a source with these `weights`. This one draws every sample once, whatever they are."""
        return self

    @property
    def keeps_to_placement(self) -> bool:
        """Tell whether a rank draws only what it or its peers hold."""
        return self.placement is not None

    @property
    def period(self) -> int:
        """Return the number of updates in a row that hold the same work as any other such stretch."""
        return 1

    def epoch_length(self, count: int) -> int:
        """Return the number of draws in an epoch, over all ranks."""
        return count

    def fitting(self, count: int, batching: Batching) -> int:
        """Return the smallest usable number of training samples, from `count` upwards."""
        if self.remainder is Remainder.REFUSE:
            return -(-count // batching.effective) * batching.effective
        return max(count, batching.per_step) if self.remainder is Remainder.CARRY else count

    def check(self, count: int, batching: Batching) -> None:
        if self.fitting(count, batching) == count:
            return
        needed = batching.effective if self.remainder is Remainder.REFUSE else batching.per_step
        if count < needed:
            raise InputError(
                f"{count} training samples do not fill one batch of {needed} over {batching.ranks} rank(s); "
                "lower batch_size or global_batch_size, or use more data"
            )
        raise InputError(
            f"{count} training samples do not divide into global batches of {needed}; "
            f"change batch_size, or set data.train_samples={count - count % needed}"
        )

    def steps(self, count: int, batching: Batching) -> int:
        whole, rest = divmod(self.epoch_length(count), batching.per_step)
        return whole + 1 if rest and self.remainder is not Remainder.CARRY else whole

    def updates(self, count: int, batching: Batching, epochs: int) -> int:
        """Return the number of updates in this many epochs."""
        steps = self.steps(count, batching)
        if self.remainder is Remainder.CARRY:
            return epochs * steps // batching.accumulation
        return epochs * -(-steps // batching.accumulation)

    def shard(self, count: int, batching: Batching, rank: int, epoch: int, seed: int) -> Shard:
        """Return a rank's batches for one epoch. All ranks get equally many."""
        if self.placement is None:
            order = self.permutation(count, epoch, seed)
        else:
            order, places = self.placement.copy(), _places(count, batching.ranks, self.peers or ())
            order[places] = order[places][seeded_permutation(len(places), epoch, seed)]
        if self.sizes is not None:
            order = _balanced(order, self.sizes, batching, list(self.peers or range(batching.ranks)))
        mine = np.arange(rank, len(order), batching.ranks)
        steps = self.steps(count, batching)
        return Shard(_rows(order[mine], _seeds(mine, epoch, seed), NO_CHOICE), batching.size, steps).between(0, steps)


@dataclass(frozen=True, eq=False)
class WeightedSampler(Sampler):
    """Draws every sample independently, with replacement. The data does not end an epoch: a number of draws does."""

    draws: int = 0  # between two validations, over all ranks; a whole number of updates
    choices: int = 0  # if set, all draws of an update carry its `shared_choice` among this many
    weights: np.ndarray | None = None

    def weighted(self, weights: np.ndarray | None) -> "WeightedSampler":
        return dataclasses.replace(self, weights=weights)

    @property
    def keeps_to_placement(self) -> bool:
        return False

    @property
    def period(self) -> int:
        return self.choices or 1

    def epoch_length(self, count: int) -> int:
        return self.draws

    def shard(self, count: int, batching: Batching, rank: int, epoch: int, seed: int) -> Shard:
        """Return a rank's batches for one epoch. An epoch has the same draws on any ranks, staged or not."""
        bounds = np.cumsum(np.ones(count) if self.weights is None else self.weights[:count], dtype=np.float64)
        random = np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4))
        samples = bounds[:-1].searchsorted(random.random_sample(self.draws) * bounds[-1], "right")
        order = np.arange(self.draws)
        if self.placement is not None:
            order = _near_holders(np.argsort(self.placement)[samples] % batching.ranks, batching.ranks)
        if self.sizes is not None:
            order = _balanced(order, self.sizes[samples], batching, list(self.peers or range(batching.ranks)))

        places = np.arange(rank, self.draws, batching.ranks)
        updates = (epoch * self.draws + places) // batching.effective
        choices = np.full(len(places), NO_CHOICE)
        if self.choices:
            for update in np.unique(updates).tolist():
                choices[updates == update] = shared_choice(seed, update, self.choices)
        mine = order[places]
        return Shard(
            _rows(samples[mine], _seeds(mine, epoch, seed), choices), batching.size, self.steps(count, batching)
        )


def _rows(samples: np.ndarray, seeds: np.ndarray, choices: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(samples, seeds, choices), axis=1)


def _seeds(places: np.ndarray, epoch: int, seed: int) -> np.ndarray:
    """Return the draws' seeds. They follow from the position in the epoch, whatever the number of ranks."""
    return places + (int(np.random.SeedSequence([seed, epoch, 1]).generate_state(1, np.uint64)[0]) >> 2)


def _near_holders(holders: np.ndarray, ranks: int) -> np.ndarray:
    """Order an epoch's draws so that each falls to the rank that holds its sample, while that rank has places left."""
    by_holder = np.argsort(holders, kind="stable")
    turns = np.arange(len(holders)) - holders[by_holder].searchsorted(holders[by_holder])
    places = turns * ranks + holders[by_holder]
    fits = places < len(holders)
    order = np.full(len(holders), -1)
    order[places[fits]] = by_holder[fits]
    order[order < 0] = by_holder[~fits]
    return order


def _places(count: int, ranks: int, peers: Sequence[int]) -> np.ndarray:
    """Return the places in an epoch that fall to the peers, in ascending order."""
    places = (np.arange(0, count, ranks)[:, None] + np.sort(peers)).ravel()
    return places[places < count]


def _balanced(order: np.ndarray, sizes: np.ndarray, batching: Batching, peers: list[int]) -> np.ndarray:
    """Hand out the samples of each whole update from the largest down, to and fro over the peers."""
    order, rounds = order.copy(), batching.effective // batching.ranks
    updates = order[: len(order) - len(order) % batching.effective].reshape(-1, rounds, batching.ranks)
    samples = updates[:, :, peers].reshape(-1, rounds * len(peers))
    by_size = np.argsort(-sizes[samples], axis=1, kind="stable")
    handed_out = np.take_along_axis(samples, by_size, axis=1).reshape(-1, rounds, len(peers))
    handed_out[:, 1::2] = handed_out[:, 1::2, ::-1]
    updates[:, :, peers] = handed_out
    return order


def fixed_placement(count: int, seed: int) -> np.ndarray:
    """Return the `Sampler.placement` of a staged copy, and of a shard in device memory."""
    return seeded_permutation(count, 0, seed)


def validation_share(count: int, rank: int, ranks: int) -> list[int]:
    """Return a rank's validation samples: a block, and one of the rest. Shares may differ in length."""
    block = count // ranks
    return [*range(rank * block, (rank + 1) * block), *range(ranks * block + rank, count, ranks)]
