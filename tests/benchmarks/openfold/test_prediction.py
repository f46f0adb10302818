"""Predicting chains with a checkpoint of the reference."""

import numpy as np
import pytest
import torch
from Bio.PDB import PDBParser

import mlhpc
from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.metric import lddt
from mlhpc.cli.main import main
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
            assert residue[name].bfactor == pytest.approx(folded.plddt[0, place], abs=0.01)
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
