"""Joining samples into a batch, with no more padding than the hardware wants."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mlhpc.benchmarks.openfold.network.memory import BatchShape
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.benchmark.base import Batch
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError

_GPU_MULTIPLE = 8  # of every length that attention or a product runs over
# The features that the network, the loss and the metric read, by their leading axes.
_FEATURES = {
    (): ("resolution", "use_clamped_fape"),
    ("residues",): (
        *("aatype", "residue_index", "seq_mask", "target_feat", "all_atom_positions", "all_atom_mask"),
        *("atom14_gt_positions", "atom14_gt_exists", "atom14_alt_gt_positions", "atom14_alt_gt_exists"),
        *("rigidgroups_gt_frames", "rigidgroups_alt_gt_frames", "rigidgroups_gt_exists"),
        *("backbone_rigid_tensor", "backbone_rigid_mask", "chi_angles_sin_cos", "chi_mask"),
        *("pseudo_beta", "pseudo_beta_mask"),
    ),
    ("templates",): ("template_mask",),
    ("templates", "residues"): (
        *("template_aatype", "template_all_atom_mask", "template_pseudo_beta", "template_pseudo_beta_mask"),
        *("template_torsion_angles_sin_cos", "template_alt_torsion_angles_sin_cos", "template_torsion_angles_mask"),
    ),
    ("passes", "centres", "residues"): ("msa_feat", "msa_mask", "true_msa", "bert_mask"),
    ("passes", "extra_rows", "residues"): ("extra_msa", "extra_msa_mask", "extra_has_deletion", "extra_deletion_value"),
}


def conformed(sample: Sample, like: Sample) -> Sample:
    """Return a user's features in the types of `like`. Refuse shapes that `stack` would silently pad or cut."""
    lengths: dict[str, int] = {}
    arrays = {}
    for axes, names in _FEATURES.items():
        for name in names:
            if name not in sample:
                raise InputError(f"the sample has no array {name!r}")
            shape, trailing = sample[name].shape, like[name].shape[len(axes) :]
            if len(shape) == like[name].ndim:
                lengths = dict(zip(axes, shape, strict=False)) | lengths
            wanted = (*(lengths.get(axis, axis) for axis in axes), *trailing)
            if shape != wanted:
                raise InputError(f"the sample's {name} has the shape {shape}, not ({', '.join(map(str, wanted))})")
            arrays[name] = sample[name].astype(like[name].dtype)
    return arrays


def shape_of(batch: Mapping[str, torch.Tensor]) -> BatchShape:
    samples, _, centres, residues = batch["msa_mask"].shape
    return BatchShape(samples, residues, centres, batch["extra_msa"].shape[2], batch["template_mask"].shape[1])


def smallest_shape(samples: Sequence[Sample]) -> BatchShape:
    """Return the shape that just holds the samples. The extra stack acts even without rows, so it gets a masked one."""
    return BatchShape(
        len(samples),
        max(len(sample["aatype"]) for sample in samples),
        max(sample["msa_mask"].shape[1] for sample in samples),
        max(1, *(sample["extra_msa"].shape[1] for sample in samples)),
        max(len(sample["template_mask"]) for sample in samples),
    )


def fixed_shape(least: BatchShape, hparams: OpenFoldHparams) -> BatchShape:
    """Return the one shape of all training batches. Only a whole chain, in validation, can be longer."""
    largest = (hparams.train_sequence_crop_size, hparams.max_msa_clusters, hparams.max_extra_msa, hparams.max_templates)
    return BatchShape(least.samples, *map(max, least[1:], largest))


def aligned_shape(least: BatchShape) -> BatchShape:
    """Return the next shape whose rows a GPU's fast kernels can take."""

    def rounded(length: int) -> int:
        return -(-length // _GPU_MULTIPLE) * _GPU_MULTIPLE

    centres = rounded(least.centres + least.templates) - least.templates  # each template adds a row to the centres
    return least._replace(residues=rounded(least.residues), centres=centres, extra_rows=rounded(least.extra_rows))


def stack(samples: Sequence[Sample], shape: BatchShape) -> Batch:
    """Pad the samples with zeros, or cut them, to a shape. They all have equally many passes."""
    lengths, batch = {**shape._asdict(), "passes": len(samples[0]["msa_feat"])}, {}
    for axes, names in _FEATURES.items():
        leading = [lengths[axis] for axis in axes]
        for name in names:
            like = samples[0][name]
            values = np.zeros((len(samples), *leading, *like.shape[len(axes) :]), like.dtype)
            for number, sample in enumerate(samples):
                common = tuple(slice(min(own, most)) for own, most in zip(sample[name].shape, leading, strict=False))
                values[number, ...][common] = sample[name][common]
            batch[name] = torch.from_numpy(values)
    return batch


def first_passes(batch: Batch, count: int) -> Batch:
    names = [name for axes, names in _FEATURES.items() if "passes" in axes for name in names]
    return {**batch, **{name: batch[name][:, :count].contiguous() for name in names}}
