"""Draws of samples, and random values that all ranks draw alike without talking to each other."""

from typing import NamedTuple

import numpy as np

NO_CHOICE = -1
_STREAM = 1  # keeps these draws apart from the order of the samples


class Draw(NamedTuple):
    """One use of a sample."""

    sample: int  # its index
    seed: int  # for whatever is random in loading it
    choice: int = NO_CHOICE  # the `shared_choice` of its update, if the sampler makes one


def shared_choice(seed: int, update: int, count: int) -> int:
    """Return an update's choice among `count`. Every `count` updates take each choice once, in a shuffled order.

    It depends only on the run's seed and the update, so it holds on any number of ranks and after resuming.
    """
    cycle, place = divmod(update, count)
    state = np.random.SeedSequence([seed, cycle], spawn_key=[_STREAM]).generate_state(4)
    return int(np.random.RandomState(state).permutation(count)[place])
