"""Decides which rank draws which sample, with which seed, at which step."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlhpc.core.config.settings import Batching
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

    draws: np.ndarray  # a row per draw: the sample's index, and a seed for whatever is random in loading it
    batch_size: int
    steps: int  # the last batches may be short or empty

    @classmethod
    def of(cls, indices: Sequence[int] | np.ndarray, batch_size: int) -> "Shard":
        """Return the shard that takes these samples in order, each with its index as its seed."""
        column = np.asarray(indices, np.int64)
        return cls(np.stack([column, column], axis=1), batch_size, -(-len(column) // batch_size))

    @property
    def indices(self) -> np.ndarray:
        return self.draws[:, 0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.draws[step * self.batch_size : (step + 1) * self.batch_size] for step in range(self.steps))

    @property
    def batch_sizes(self) -> set[int]:
        """The sizes that occur, but for 0."""
        return {min(self.batch_size, len(self.draws)), len(self.draws) % self.batch_size} - {0}

    def between(self, first: int, last: int) -> "Shard":
        """Return the batches from step `first` up to, and without, step `last`."""
        last = max(first, min(last, self.steps))
        return Shard(self.draws[first * self.batch_size : last * self.batch_size], self.batch_size, last - first)


@dataclass(frozen=True, eq=False)
class Sampler:
    """Orders an epoch's draws, and hands them to the ranks in turn.

    That puts the same samples into an update however it is spread over ranks and steps. An epoch is the stretch between
    two validations. To draw with replacement, override `epoch_length`, and give a `permutation` of that length.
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
        """Return the number of updates in so many epochs."""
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
        # A draw's seed follows from its place in the epoch, so it does not depend on the number of ranks.
        first_seed = int(np.random.SeedSequence([seed, epoch, 1]).generate_state(1, np.uint64)[0]) >> 2
        mine = np.arange(rank, len(order), batching.ranks)
        steps = self.steps(count, batching)
        return Shard(np.stack([order[mine], first_seed + mine], axis=1), batching.size, steps).between(0, steps)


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
