"""An alignment's features for one pass of the network: masked cluster centres, their profiles, and extra rows."""

import math

import numpy as np
import torch
from torch.nn import functional

from mlhpc.benchmarks.openfold.chemistry import GAP, LETTERS, MASK
from mlhpc.benchmarks.openfold.data.a3m import Msa
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.data.source import Sample

_KINDS = MASK + 1
_ONE_HOT = np.eye(_KINDS, dtype=np.float32)
_CHANNELS = 2 * _KINDS + 3


def _squashed(deletions: np.ndarray) -> np.ndarray:
    return np.arctan(deletions.astype(np.float32) / 3) * np.float32(2 / math.pi)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


class Clustering:
    """Holds what all passes share. Rows are compared over the whole chain, but only a window is expanded."""

    def __init__(self, msa: Msa, window: slice, hparams: OpenFoldHparams, reference_streams: bool) -> None:
        """With `reference_streams`, a seed gives the reference's very draws, which takes longer."""
        self._msa, self._window, self._hparams, self._reference_streams = msa, window, hparams, reference_streams
        rows, length = msa.tokens.shape
        self._cells = msa.tokens + np.arange(length, dtype=np.int32) * _KINDS  # numbers each pair of column and token
        counts = torch.bincount(torch.from_numpy(self._cells).flatten(), minlength=length * _KINDS).numpy()
        self._profile = (counts.reshape(length, _KINDS) / rows).astype(np.float32)
        self._deletions = msa.deletions[:, window]
        self._deleted = np.divmod(np.flatnonzero(self._deletions != 0), self._deletions.shape[1])
        self._deleted_counts = self._deletions[self._deleted]

    def _chances(self, tokens: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the distribution from which each of these cells is redrawn."""
        hparams = self._hparams
        uniform, profile = hparams.masked_msa_uniform_prob, hparams.masked_msa_profile_prob
        same = hparams.masked_msa_same_prob
        chances = np.float32(profile) * self._profile[columns]
        chances[:, : len(LETTERS)] += np.float32(uniform / len(LETTERS))
        chances += np.float32(same) * _ONE_HOT[tokens]
        chances[:, MASK] = max(0.0, 1 - uniform - profile - same)
        return chances

    def _masked(self, tokens: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres with some cells redrawn, and which those are."""
        generator = _generator(seed)
        chosen = (torch.rand(tokens.shape, generator=generator) < self._hparams.masked_msa_replace_fraction).numpy()
        rows, columns = np.nonzero(np.ones_like(chosen) if self._reference_streams else chosen)
        chances = torch.from_numpy(self._chances(tokens[rows, columns], columns))
        redrawn = tokens.copy()
        redrawn[rows, columns] = torch.multinomial(chances + 1e-10, 1, True, generator=generator).numpy()[:, 0]
        return np.where(chosen, redrawn, tokens), chosen

    def _nearest(self, centres: np.ndarray) -> np.ndarray:
        """Return, for every row, the centre with which it shares most letters.

        A table says which centres have each token in each column, so a row sums one line of it per column. That is
        a 23rd of the arithmetic in a product of one-hots.
        """
        count, length = centres.shape
        table = np.zeros((length, _KINDS, count), np.float32)
        table[np.arange(length), centres, np.arange(count)[:, None]] = 1
        table[:, GAP:] = 0
        lines = torch.from_numpy(table.reshape(-1, count))
        return functional.embedding_bag(torch.from_numpy(self._cells), lines, mode="sum").numpy().argmax(axis=1)

    def _centre_features(self, rows: np.ndarray, masked: np.ndarray) -> np.ndarray:
        window, count = self._window, len(rows)
        clusters = self._nearest(masked) if count < len(self._cells) else np.empty(count, np.int64)
        clusters[rows] = np.arange(count)
        sizes = np.bincount(clusters).astype(np.float32)[:, None] + np.float32(1e-6)
        own, deletions = _ONE_HOT[masked[:, window]], self._deletions[rows]
        length = own.shape[1]

        # One count over all rows, with each centre in its own cluster; then its tokens give way to the masked ones.
        shifts = ((clusters * length - window.start) * _KINDS).astype(np.int32)
        cells = torch.from_numpy(self._cells[:, window] + shifts[:, None]).flatten()
        tokens = torch.bincount(cells, minlength=own.size).numpy().reshape(own.shape).astype(np.float32)
        tokens += own - _ONE_HOT[self._msa.tokens[rows, window]]
        places = clusters[self._deleted[0]] * length + self._deleted[1]
        deleted = np.bincount(places, self._deleted_counts, count * length).reshape(count, length)

        features = np.empty((count, length, _CHANNELS), np.float32)
        features[..., :_KINDS] = own
        features[..., _KINDS] = deletions > 0
        features[..., _KINDS + 1] = _squashed(deletions)
        features[..., _KINDS + 2 : -1] = tokens / sizes[..., None]
        features[..., -1] = _squashed(deleted / sizes)
        return features

    def features(self, seed: int) -> Sample:
        tokens, window, hparams = self._msa.tokens, self._window, self._hparams
        order = np.concatenate([[0], 1 + torch.randperm(len(tokens) - 1, generator=_generator(seed)).numpy()])
        centres, others = order[: hparams.max_msa_clusters], order[hparams.max_msa_clusters :]
        extra = others[torch.randperm(len(others), generator=_generator(seed)).numpy()[: hparams.max_extra_msa]]
        masked, chosen = self._masked(tokens[centres], seed)
        true_tokens, extra_deletions = tokens[centres, window], self._deletions[extra]
        return {
            "msa_feat": self._centre_features(centres, masked),
            "msa_mask": np.ones(true_tokens.shape, np.float32),
            "true_msa": true_tokens.astype(np.int64),
            "bert_mask": chosen[:, window].astype(np.float32),
            "extra_msa": tokens[extra, window].astype(np.int64),
            "extra_msa_mask": np.ones(extra_deletions.shape, np.float32),
            "extra_has_deletion": (extra_deletions > 0).astype(np.float32),
            "extra_deletion_value": _squashed(extra_deletions),
        }
