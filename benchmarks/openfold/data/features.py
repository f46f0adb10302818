"""A chain's features, under the reference's names but without its padding.

The arrays that come from the alignment have a leading axis with one entry for each pass of the network.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlhpc.benchmarks.openfold.chemistry import UNKNOWN
from mlhpc.benchmarks.openfold.data import a3m, geometry
from mlhpc.benchmarks.openfold.data.clustering import Clustering
from mlhpc.benchmarks.openfold.data.structures import Atoms
from mlhpc.benchmarks.openfold.data.templates import Candidate, Template
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.data.source import Sample

_SHUFFLED_CANDIDATES = 20


class Chain(NamedTuple):
    name: str
    sequence: str
    atoms: Atoms
    resolution: float
    msa: a3m.Msa
    candidates: Sequence[Candidate] = ()  # the best first
    build_templates: Callable[[Iterable[Candidate]], Iterator[Template]] = lambda candidates: iter(())


def _stacked(samples: Sequence[Sample]) -> Sample:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _template_features(chain: Chain, templates: Sequence[Template], window: slice) -> Sample:
    # Without a template, the chain itself lends the shapes, and is cut off again.
    shown = [(a3m.aligned_tokens(template.sequence.encode()), template.atoms) for template in templates]
    shown = shown or [(a3m.own_tokens(chain.sequence), chain.atoms)]
    stacked = _stacked([geometry.template_structure(aatype, atoms, window) for aatype, atoms in shown])
    return {
        **{f"template_{name}": array[: len(templates)] for name, array in stacked.items()},
        "template_mask": np.ones(len(templates), np.float32),
        "template_sum_probs": np.array([template.sum_probs for template in templates], np.float32).reshape(-1, 1),
    }


def of_window(
    chain: Chain, templates: Sequence[Template], window: slice, passes: Sequence[Sample], clamped: bool
) -> Sample:
    """Return the features of a window, once everything that is random has been drawn."""
    aatype = a3m.own_tokens(chain.sequence)
    residues = np.arange(len(aatype), dtype=np.int64)[window]
    return {
        "residue_index": residues,
        "seq_length": np.array(len(residues), np.int64),
        "seq_mask": np.ones(len(residues), np.float32),
        "target_feat": np.eye(UNKNOWN + 2, dtype=np.float32)[aatype[window] + 1],
        "resolution": np.array(chain.resolution, np.float32),
        "use_clamped_fape": np.array(clamped, np.float32),
        **geometry.true_structure(aatype, chain.atoms, window),
        **_template_features(chain, templates, window),
        **_stacked(passes),
    }


def for_validation(chain: Chain, hparams: OpenFoldHparams) -> Sample:
    """Return the features of the whole chain. Its name is the seed, so they are the reference's in every run."""
    seed, window = random.Random(chain.name).getrandbits(64), slice(0, len(chain.sequence))
    templates = list(itertools.islice(chain.build_templates(chain.candidates), hparams.max_templates))
    clustering = Clustering(chain.msa, window, hparams, reference_streams=True)
    passes = [clustering.features(seed + number) for number in range(hparams.num_recycling_iters + 1)]
    return of_window(chain, templates, window, passes, clamped=True)


def _training_templates(chain: Chain, hparams: OpenFoldHparams, stream: np.random.RandomState) -> list[Template]:
    best = [chain.candidates[place] for place in stream.permutation(min(_SHUFFLED_CANDIDATES, len(chain.candidates)))]
    built = chain.build_templates([*best, *chain.candidates[len(best) :]])
    templates = list(itertools.islice(built, hparams.max_templates))
    if not hparams.subsample_templates:
        return templates
    kept = stream.permutation(len(templates))[stream.randint(len(templates) + 1) :]
    return [templates[place] for place in kept]


def for_training(chain: Chain, hparams: OpenFoldHparams, seed: int, passes: int) -> Sample:
    """Return the features of a random crop, for this many passes of the network."""
    stream = np.random.RandomState(np.random.SeedSequence(seed).generate_state(4))
    length = min(len(chain.sequence), hparams.train_sequence_crop_size)
    start = stream.randint(len(chain.sequence) - length + 1)
    window, clamped = slice(start, start + length), stream.random_sample() < hparams.use_clamped_fape_probability
    templates = _training_templates(chain, hparams, stream)
    clustering = Clustering(chain.msa, window, hparams, reference_streams=False)
    seeds = stream.randint(2**32, size=passes).tolist()
    return of_window(chain, templates, window, [clustering.features(each) for each in seeds], clamped)
