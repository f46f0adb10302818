"""OpenFold's training features the way the reference makes them.

It parses letter by letter, expands the whole alignment into one-hots for each of four passes, and unpickles a whole
structure file for every chain. The hits and the geometry go through our code, which favours this baseline.
"""

import itertools
import math
import pickle
import zlib

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from mlhpc.benchmarks.openfold.data import features, hhr, tables, templates
from mlhpc.benchmarks.openfold.data.source import Chains
from mlhpc.benchmarks.openfold.data.structures import Atoms, PdbEntry, StructureFiles
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.data.source import Sample

_TOKENS = {letter: token for token, letter in enumerate("ARNDCQEGHILKMFPSTWYVX-")}
_TOKENS |= {"B": 3, "Z": 6, "U": 4, "J": 20, "O": 20}


class _WholeFiles(StructureFiles):
    """Unpickles a file for each entry that it is asked about in turn."""

    _latest: tuple[str, dict] = ("", {})

    def _loaded(self, name: str) -> dict:
        if self._latest[0] != name:
            self._latest = name, pickle.loads(self.path(name).read_bytes())[name]
        return self._latest[1]

    def entry(self, name: str) -> PdbEntry:
        entry = self._loaded(name)
        return PdbEntry(entry["resolution"], entry["sequences"], entry["atoms"])

    def atoms(self, name: str, chain: str) -> Atoms:
        pairs = zip(self._loaded(name)["atoms"][chain].values(), (np.float32, np.bool_), strict=True)
        atoms = Atoms(*(np.frombuffer(zlib.decompress(packed), kind).reshape(shape) for (packed, shape), kind in pairs))
        self._latest = ("", {})  # in the official set, the next template lies in another file
        return atoms


def parse(texts: list[str]) -> tuple[Tensor, Tensor]:
    seen, tokens, deletions = set(), [], []
    for text in texts:
        for record in text.split(">")[1:]:
            letters, counts, count = [], [], 0
            for letter in "".join(record.splitlines()[1:]):
                if letter.islower():
                    count += 1
                else:
                    letters.append(letter)
                    counts.append(count)
                    count = 0
            if (row := "".join(letters)) not in seen:
                seen.add(row)
                tokens.append([_TOKENS[letter] for letter in row])
                deletions.append(counts)
    return torch.from_numpy(np.array(tokens)), torch.from_numpy(np.array(deletions, np.float32))


def _squashed(deletions: Tensor) -> Tensor:
    return torch.atan(deletions / 3) * (2 / math.pi)


def one_pass(msa: Tensor, deletions: Tensor, profile: Tensor, hparams: OpenFoldHparams, seed: int) -> dict[str, Tensor]:
    def generator() -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    order = torch.cat([torch.zeros(1, dtype=torch.int64), 1 + torch.randperm(len(msa) - 1, generator=generator())])
    chosen, others = order[: hparams.max_msa_clusters], order[hparams.max_msa_clusters :]
    true, extra, own_deletions, extra_deletions = msa[chosen], msa[others], deletions[chosen], deletions[others]

    chances = 0.1 * torch.tensor([0.05] * 20 + [0, 0]) + 0.1 * profile + 0.1 * one_hot(true, 22)
    masking = generator()
    bert_mask = torch.rand(true.shape, generator=masking) < 0.15
    redrawn = torch.multinomial(pad(chances, (0, 1), value=0.7).flatten(0, 1) + 1e-10, 1, True, generator=masking)
    centres = one_hot(torch.where(bert_mask, redrawn.view(true.shape), true), 23).float()

    extra_hot = one_hot(extra, 23).float()
    nearest = (extra_hot.flatten(1) @ (centres * (torch.arange(23) < 21)).flatten(1).T).argmax(1)
    sizes = (torch.bincount(nearest, minlength=len(centres)) + 1 + 1e-6)[:, None]
    cluster_profile = centres.index_add(0, nearest, extra_hot) / sizes[..., None]
    mean_deletions = own_deletions.index_add(0, nearest, extra_deletions) / sizes

    kept = torch.randperm(len(extra), generator=generator())[: hparams.max_extra_msa]
    has, value, mean = own_deletions.clamp(max=1), _squashed(own_deletions), _squashed(mean_deletions)
    return {
        "msa_feat": torch.cat([centres, has[..., None], value[..., None], cluster_profile, mean[..., None]], -1),
        "msa_mask": torch.ones(true.shape),
        "true_msa": true,
        "bert_mask": bert_mask.float(),
        "extra_msa": extra[kept],
        "extra_msa_mask": torch.ones(extra[kept].shape),
        "extra_has_deletion": extra_deletions[kept].clamp(max=1),
        "extra_deletion_value": _squashed(extra_deletions[kept]),
    }


def sample(source: Chains, index: int, hparams: OpenFoldHparams, seed: int) -> Sample:
    """Return the features of a chain's first crop, with all its passes and its best templates."""
    stored, files = source.stored(index), _WholeFiles(source.data.structures.folder)
    *alignments, report = (stored[name].tobytes() for name in tables.TEXTS)
    entry, _, name = source.name(index).partition("_")
    sequence, resolution, atoms = files.sequence(entry, name), files.entry(entry).resolution, files.atoms(entry, name)
    candidates = templates.candidates(hhr.read_hits(report), source.data.chains, source.rows[index], sequence)
    found = list(itertools.islice(templates.build(candidates, sequence, files), hparams.max_templates))

    msa, deletions = parse([text.decode() for text in alignments])
    profile, window = one_hot(msa, 22).float().mean(0), slice(0, hparams.train_sequence_crop_size)
    passes = []
    for number in range(hparams.num_recycling_iters + 1):
        whole = one_pass(msa, deletions, profile, hparams, seed + number)
        passes.append({key: array[:, window].numpy() for key, array in whole.items()})
    chain = features.Chain(source.name(index), sequence, atoms, resolution, msa=None)
    return features.of_window(chain, found, window, passes, clamped=True)
