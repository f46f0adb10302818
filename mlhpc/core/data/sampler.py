"""Which rank sees which sample at which step."""

import enum
from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Order:
    remainder: Remainder = Remainder.TRAIN
    permutation: Callable[[int, int, int], np.ndarray] = seeded_permutation  # of (count, epoch from 0, seed)
    peers: Sequence[int] | None = None  # the ranks that hold this one's samples too; by default all

    def confined(self, deal: np.ndarray, node: Sequence[int], ranks: int) -> "Order":
        """For the ranks of one node: each epoch shuffles, among them, only what `deal` gave them."""
        places = np.flatnonzero(np.isin(np.arange(len(deal)) % ranks, node))

        def permutation(count: int, epoch: int, seed: int) -> np.ndarray:
            shuffled = deal.copy()
            shuffled[places] = deal[places][seeded_permutation(len(places), epoch, seed)]
            return shuffled

        return Order(self.remainder, permutation, node)

    def balanced(self, sizes: np.ndarray, batching: Batching) -> "Order":
        """Each whole update keeps its samples, but deals them from the largest down, to and fro over the ranks."""
        peers = list(self.peers or range(batching.ranks))

        def permutation(count: int, epoch: int, seed: int) -> np.ndarray:
            order = self.permutation(count, epoch, seed).copy()
            updates = order[: count - count % batching.effective].reshape(
                -1, batching.effective // batching.ranks, batching.ranks
            )
            for update in updates:
                samples = update[:, peers].ravel()
                rounds = samples[np.argsort(-sizes[samples], kind="stable")].reshape(-1, len(peers))
                rounds[1::2] = rounds[1::2, ::-1]
                update[:, peers] = rounds
            return order

        return Order(self.remainder, permutation, self.peers)

    def fitting(self, count: int, batching: Batching) -> int:
        """The smallest usable number of training samples, from `count` upwards."""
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
        return count // batching.per_step if self.remainder is Remainder.CARRY else -(-count // batching.per_step)

    def batches(self, count: int, batching: Batching, rank: int, epoch: int, seed: int) -> list[list[int]]:
        """A rank's batches for one epoch. All ranks get equally many, so the last may be short or empty.

        Dealing in turn puts the same samples into an update however it is spread over ranks and steps.
        """
        mine, size = self.permutation(count, epoch, seed)[rank :: batching.ranks].tolist(), batching.size
        return [mine[step * size : (step + 1) * size] for step in range(self.steps(count, batching))]


def validation_share(count: int, rank: int, ranks: int) -> list[int]:
    """Every sample once: a block per rank, and the rest one each."""
    block = count // ranks
    return [*range(rank * block, (rank + 1) * block), *range(ranks * block + rank, count, ranks)]


def validation_batches(count: int, size: int, rank: int, ranks: int) -> list[list[int]]:
    """Ranks get different numbers of batches."""
    mine = validation_share(count, rank, ranks)
    return [mine[start : start + size] for start in range(0, len(mine), size)]
