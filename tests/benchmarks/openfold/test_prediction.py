"""Predicting chains with a checkpoint of the reference."""

import gzip

import numpy as np
import pytest
import torch
from Bio.PDB import PDBParser

import mlhpc
from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.data import queries
from mlhpc.benchmarks.openfold.metric import lddt
from mlhpc.cli.main import main
from mlhpc.core.benchmark import pictures
from mlhpc.errors import InputError
from tests.support import openfold
from tests.support.commands import shared
from tests.support.training import golden, hparams

SEQUENCE = "MKXAELWQKRGP"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    stated = golden("openfold")
    checkpoint = openfold.save_checkpoint(tmp_path_factory.mktemp("weights") / "reference.pt", adam_state=False)
    return [str(checkpoint), *hparams(stated["network"] | stated["features"]["settings"])]


def read_chain(path):
    (chain,) = PDBParser(PERMISSIVE=False).get_structure("", path).get_chains()
    return chain


@openfold.needs_recorded_draws
def test_the_pdb_files_of_a_data_set_hold_what_validation_scores(arguments, tmp_path):
    assert (
        main(["predict", arguments[0], str(shared("parity/openfold/data")), *arguments[1:], "--out", str(tmp_path)])
        == 0
    )
    stated = golden("openfold")
    network = openfold.network(stated["network"]).eval()
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == stated["splits"]["validation"]
    batch = openfold.batch_of(openfold.stored_sample("val_1"))
    with torch.no_grad():
        folded = network(batch)
    written = torch.zeros_like(folded.atoms)
    for residue in read_chain(tmp_path / "7cz9_D.pdb"):
        place = residue.id[1] - 1
        token = batch["aatype"][0, place]
        assert residue.resname == chemistry.RESIDUE_NAMES[token]
        for slot, name in enumerate(chemistry.ATOM14_NAMES[token]):
            written[0, place, slot] = torch.tensor(residue[name].coord)
            assert residue[name].element == name[0]
            assert residue[name].bfactor == pytest.approx(folded.plddt[0, place].item(), abs=0.01)
    torch.testing.assert_close(written, folded.atoms, atol=2e-3, rtol=0)
    assert lddt(written, batch).chains == pytest.approx(lddt(folded.atoms, batch).chains, abs=1e-3)


def test_a_sequence_or_an_alignment_needs_no_data_set(arguments, tmp_path):
    alignment = f"#12\t1\n>query\n{SEQUENCE}\n>hit\nMR-AEaaLWQKKG-\n\0"
    (tmp_path / "aligned.a3m").write_text(alignment)
    (tmp_path / "two.fasta").write_text(f">one\r\n{SEQUENCE.lower()}*\r\n>other\r\nACD\r\nEF", "utf-16")
    inputs = [str(tmp_path / name) for name in ("aligned.a3m", "two.fasta")]
    assert main(["predict", arguments[0], *inputs, *arguments[1:], "--out", str(tmp_path / "out")]) == 0
    model = mlhpc.load(arguments[0], dict(word.split("=") for word in arguments[1:]))
    alone, aligned = model.predict(SEQUENCE), model.predict({"sequence": SEQUENCE, "alignment": alignment[:-1]})
    assert not np.allclose(alone["positions"], aligned["positions"], atol=0.01)
    for name, prediction in (("two.00000", alone), ("aligned", aligned)):
        found = [residue["CA"].coord for residue in read_chain(tmp_path / f"out/{name}.pdb")]
        np.testing.assert_allclose(found, np.delete(prediction["positions"][:, chemistry.CA], 2, axis=0), atol=1e-3)
    assert len(read_chain(tmp_path / "out/two.00001.pdb")) == 5
    for sample, said in [("AC-D", "'-' at place 3"), ("A" * 3000, "3,000"), (7, "is a sequence"), ("", "0 residues")]:
        with pytest.raises(InputError, match=said):
            model.predict(sample)
    with pytest.raises(InputError, match="a row has 2 columns"):
        model.predict({"sequence": "ACD", "alignment": ">hit\nAC"})


@pytest.fixture(scope="module")
def model(arguments):
    return mlhpc.load(arguments[0], dict(word.split("=") for word in arguments[1:]))


@pytest.mark.parametrize(
    "text",
    [
        ">ss_pred PSIPRED\nCHHC\n>ss_conf\n9889\n>query\nACDE\n>hit\nAkkC-E\n",
        ">query\nA..CDE\n>hit\nAkkC-E\n",
        ";a comment\r>query\rACDE*\r>hit\rAkkC-E*",
    ],
)
@pytest.mark.parametrize("name", ["one.A3M", "one.a3m.gz"])
def test_alignments_are_read_as_the_fields_tools_write_them(text, name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    (chain,) = queries.read(tmp_path / name)
    msa = queries.alignment(chain["sequence"], chain["alignment"])
    assert chain["name"] == "query"
    assert msa.tokens.tolist() == [[0, 4, 3, 6], [0, 4, 21, 6]]
    assert msa.deletions.tolist() == [[0, 0, 0, 0], [0, 2, 0, 0]]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("late.fasta", ">a\nACD\n>b\nAC1\n", r"record 2 \('b'\).*'1' at place 3"),
        ("pair.fasta", ">a\nACD:EF\n", "single chains"),
        ("pair.a3m", "#2,2\t1,1\n>101\t102\nACDE\n", "single chains"),
        ("bare.fasta", "ACD\n", "starts with a '>' line"),
        pytest.param("database.fasta", ">\nA\n" * (10**6 + 1), "limit of 1,000,000 records", id="database"),
        ("plain.fasta.gz", ">a\nACD\n", "cannot be read"),
    ],
)
def test_a_file_is_refused_before_any_of_its_chains_is_predicted(name, text, said, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{said}"):
        queries.read(tmp_path / name)


def test_a_folders_files_are_taken_in_any_case_and_each_structure_keeps_its_title(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PICTURES", 0)
    (tmp_path / "TWO.FASTA").write_text(">sp|P1|A_HUMAN first\nACD\n>second\nEF\n")
    assert main(["predict", arguments[0], str(tmp_path), *arguments[1:], "--out", str(tmp_path / "out")]) == 0
    titles = [path.read_text()[:80].rstrip() for path in sorted((tmp_path / "out").iterdir())]
    assert titles == ["TITLE     sp|P1|A_HUMAN first", "TITLE     second"]


def test_features_of_another_shape_and_unknown_keys_are_refused(model):
    sample = model.prepared("ACDE")
    doubles = {name: array.astype(float) for name, array in sample.items()}
    np.testing.assert_array_equal(model.predict(doubles)["positions"], model.predict("ACDE")["positions"])
    for wrong, said in [
        ({name: array[None] for name, array in sample.items()}, "has the shape"),
        ({**sample, "msa_feat": sample["msa_feat"][:, :, :3]}, r"msa_feat has the shape \(\d, 1, 3, 49\)"),
        ({"sequence": "ACDE", "msa": ">hit\nACDF"}, "unknown key 'msa'"),
        ({"sequence": "ACDE", "alignment": "hits.a3m"}, "no record"),
    ]:
        with pytest.raises(InputError, match=said):
            model.predict(wrong)
