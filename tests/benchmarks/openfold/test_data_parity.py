"""The readers and the features against the reference's."""

import json

import numpy as np
import pytest

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.data import features, hhr, source, tables
from mlhpc.benchmarks.openfold.data.clustering import Clustering
from mlhpc.benchmarks.openfold.settings import OpenFoldData, OpenFoldHparams
from mlhpc.core.data.source import refuse
from tests.support.commands import shared
from tests.support.openfold import needs_recorded_draws

OF_ALIGNMENT = ("msa_", "true_msa", "bert_mask", "extra_")


def stated(name):
    return json.loads(shared(f"parity/openfold/{name}.json").read_text())


@pytest.fixture(scope="module")
def golden():
    return stated("golden")


@pytest.fixture(scope="module")
def settings(golden):
    return OpenFoldData(dir=shared("parity/openfold/data"), hparams=OpenFoldHparams(**golden["features"]["settings"]))


@pytest.fixture(scope="module")
def splits(settings):
    return [source.split(settings, name, refuse) for name in ("train", "validation")]


@pytest.fixture(scope="module")
def chains(splits):
    return {split.name(i): split.chain(i, split.stored(i)) for split in splits for i in range(split.count)}


def assert_equal_to_padded(ours, theirs, golden, passed_over=()):
    assert set(theirs) <= set(ours)
    for name in theirs:
        if name.startswith(passed_over):
            continue
        padded = np.pad(
            ours[name], [(0, a - b) for a, b in zip(theirs[name].shape, ours[name].shape, strict=True)] or 0
        )
        assert padded.dtype == (np.float32 if theirs[name].dtype.kind == "f" else np.int64), name
        expected = theirs[name]
        if name.startswith("template") and name.endswith("sin_cos"):  # elsewhere the reference has rounding noise
            has_psi = theirs["template_torsion_angles_mask"][..., 2] == 1
            padded, expected = padded[has_psi], expected[has_psi]
        np.testing.assert_allclose(padded, expected, rtol=0, atol=golden["tolerances"]["feature_abs"], err_msg=name)


def test_the_tables_of_the_package_are_the_published_ones():
    assert tables.cameo_targets() == stated("cameo")["targets"]
    assert list(chemistry.ATOM37) == stated("chemistry")["atom37"]
    for token, residue in enumerate(stated("chemistry")["residues"]):
        names, count = chemistry.ATOM14_NAMES[token], len(residue["atoms"])
        assert (chemistry.LETTERS[token], chemistry.RESIDUE_NAMES[token]) == (residue["letter"], residue["name"])
        assert (list(names), chemistry.ATOM14_GROUP[token, :count].tolist()) == (residue["atoms"], residue["groups"])
        np.testing.assert_array_equal(chemistry.ATOM14_POSITIONS[token, :count], np.float32(residue["positions"]))
        torsions = chemistry.CHI_ATOMS[token, chemistry.CHI_EXISTS[token] == 1]
        assert np.array(chemistry.ATOM37)[torsions].tolist() == residue["chi"]
        pairs = [{names[a], names[b]} for a, b in enumerate(chemistry.ATOM14_PARTNER[token]) if a < b]
        assert pairs == list(map(set, residue["swaps"]))


def test_the_splits_and_the_sampling_weights_are_the_references(splits, golden):
    for split, name in zip(splits, ("train", "validation"), strict=True):
        assert [split.name(index) for index in range(split.count)] == golden["splits"][name]
    np.testing.assert_allclose(splits[0].weights(), golden["splits"]["sampling_weights"], rtol=1e-8)


def test_each_chain_has_the_references_alignment_and_templates(chains, golden):
    found = {
        name: {
            "length": len(chain.sequence),
            "msa_rows": len(chain.msa.tokens),
            "msa_token_sum": chain.msa.tokens.sum(),
            "deletion_sum": chain.msa.deletions.sum(),
            "templates": [
                {"chain": template.name, "sequence": template.sequence, "atoms": template.atoms.mask.sum()}
                for template in list(chain.build_templates(chain.candidates))[:4]  # 7bgg_A's fifth is not listed
            ],
        }
        for name, chain in chains.items()
    }
    assert found == golden["chains"]


def test_a_report_of_hhsearch_gives_the_references_hits(golden):
    hits = hhr.read_hits(shared("parity/openfold/real.hhr").read_bytes())
    assert [hit._asdict() for hit in hits] == golden["real_hhr"]


@needs_recorded_draws
@pytest.mark.parametrize("index", range(3))
def test_a_validation_sample_is_the_references_with_its_random_draws(splits, golden, index):
    assert_equal_to_padded(
        splits[1].read(index), dict(np.load(shared(f"parity/openfold/features/val_{index}.npz"))), golden
    )


@needs_recorded_draws
@pytest.mark.parametrize("name", ["train_0", "train_1", "train_2"])
def test_a_training_sample_is_the_references_given_its_draws(chains, settings, golden, name):
    case, theirs = golden["features"]["files"][name], dict(np.load(shared(f"parity/openfold/features/{name}.npz")))
    chain, hparams = chains[case["chain"]], settings.hparams
    window = slice(case["crop_start"], min(case["crop_start"] + hparams.train_sequence_crop_size, len(chain.sequence)))
    by_score = {np.float32(template.sum_probs): template for template in chain.build_templates(chain.candidates)}
    templates = [by_score[score] for score in theirs["template_sum_probs"][: case["templates"], 0]]
    clustering = Clustering(chain.msa, window, hparams, reference_streams=True)
    passes = [clustering.features(case["seed"] + number) for number in range(4)]
    assert_equal_to_padded(features.of_window(chain, templates, window, passes, case["clamped"]), theirs, golden)
