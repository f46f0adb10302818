"""OpenFold's parity files as weights, checkpoints and batches."""

import json
import zlib

import numpy as np
import pytest
import torch

from mlhpc.benchmarks.openfold import batching
from mlhpc.benchmarks.openfold.network.model import AlphaFold
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from tests.support.commands import shared
from tests.support.training import golden

_ALIGNMENT = {"msa_feat", "msa_mask", "true_msa", "bert_mask"}
_FIRST_DRAWS = torch.multinomial(torch.ones(4, 23), 1, True, generator=torch.Generator().manual_seed(1)).flatten()
needs_recorded_draws = pytest.mark.skipif(
    _FIRST_DRAWS.tolist() != [0, 2, 13, 11], reason="this torch draws other numbers than the recorded reference's did"
)


def listed(file="weights.json"):
    return json.loads(shared(f"parity/openfold/{file}").read_text())


def _noise(name, shape, seed):
    return np.random.RandomState((zlib.crc32(name.encode()) + seed) % 2**32).standard_normal(shape)


def weights(file="weights.json"):
    seed = golden("openfold")["seed"]
    return {
        entry["name"]: torch.from_numpy(
            entry["mean"] + entry["std"] * _noise(entry["name"], entry["shape"], seed)
        ).float()
        for entry in listed(file)
    }


def save_checkpoint(path, adam_state):
    """Write the small network's weights as the reference would, bare or with Adam's state."""
    state, seed = weights(), golden("openfold")["seed"]
    moments = {
        number: {
            "step": torch.tensor(1000.0),
            "exp_avg": torch.from_numpy(1e-4 * _noise(f"{name}.exp_avg", value.shape, seed)).float(),
            "exp_avg_sq": torch.from_numpy(1e-7 * (1 + _noise(f"{name}.exp_avg_sq", value.shape, seed) ** 2)).float(),
        }
        for number, (name, value) in enumerate(state.items())
    }
    optimizer = {"state": moments, "param_groups": [{"lr": 1.0, "eps": 1.0, "params": list(moments)}]}
    torch.save({"alphafold_state_dict": state, "optimizer_state_dict": optimizer} if adam_state else state, path)
    return path


def network(sizes, file="weights.json"):
    with torch.device("meta"):
        model = AlphaFold(OpenFoldHparams(**sizes, dropout=False))
    model.load_state_dict(weights(file), assign=True)
    return model


def stored_sample(name, recycling=3, padded=False):
    """One of the reference's samples, for so many passes, and unless `padded` in the form that our loader gives."""
    with np.load(shared(f"parity/openfold/features/{name}.npz")) as stored:
        sample = {"use_clamped_fape": np.array(1, np.float32), **stored}
    kept = {mask: int(sample[mask][0].max(1).sum()) for mask in ("msa_mask", "extra_msa_mask")}
    residues, templates = slice(int(sample["seq_mask"].sum())), slice(int(sample["template_mask"].sum()))
    for key, value in sample.items():
        has_passes = key in _ALIGNMENT or key.startswith("extra_")
        value = value[: recycling + 1] if has_passes else value
        if padded or not value.ndim:
            pass
        elif has_passes:
            value = value[:, : kept["msa_mask" if key in _ALIGNMENT else "extra_msa_mask"], residues]
        elif key in ("template_mask", "template_sum_probs"):
            value = value[templates]
        else:
            value = value[templates, residues] if key.startswith("template_") else value[residues]
        sample[key] = value.astype(np.int64) if value.dtype.kind == "i" else value
    return sample


def batch_of(*samples):
    return batching.stack(samples, batching.smallest_shape(samples))
