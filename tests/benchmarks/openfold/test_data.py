"""OpenFold's data beyond the parity files: generated chains, other draws, and damage."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc import api
from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.data import a3m, geometry, realignment, synthetic, tables, templates
from mlhpc.benchmarks.openfold.data.clustering import Clustering
from mlhpc.benchmarks.openfold.data.hhr import Hit
from mlhpc.benchmarks.openfold.data.structures import Atoms, StructureFiles, stored_atoms
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.benchmarks.openfold.spec import OPENFOLD
from mlhpc.core.data import jobs
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.draws import Draw
from mlhpc.core.data.generated import generation
from mlhpc.core.data.source import GENERATED_MARK
from mlhpc.data_prep.verify import verify
from mlhpc.errors import InputError
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.run_folder import RunFolder
from tests.support.commands import mlhpc
from tests.support.training import final_weights, launcher, settings_of, train

SMALL = ("data.generate.train=6", "data.generate.validation=3", "data.generate.templates=4")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    root = tmp_path_factory.mktemp("chains")
    list(jobs.run_here(root, generation(OPENFOLD.data_format(), root, settings_of("openfold", *SMALL).data.generate)))
    return root


@pytest.fixture
def root(generated, tmp_path):
    return shutil.copytree(generated, tmp_path / "the data")


@pytest.fixture
def paths(root):
    return tables.DataPaths.under(root)


def opened(root, *words):
    return open_data(OPENFOLD, settings_of("openfold", f"data.dir={root}", *words).data)


def read_all(root, *words):
    return [source.read(index) for source in opened(root, *words).sources for index in range(source.count)]


def edit_index(paths, change):
    index = json.loads(paths.index_file.read_text())
    change(index)
    paths.index_file.write_text(json.dumps(index))


def test_a_generated_chain_has_the_torsions_and_the_bonds_of_its_letters():
    sequence = "AELMQKRGPVIYFTWCNDSH"
    aatype, atoms = a3m.own_tokens(sequence), synthetic.structure(np.random.RandomState(0), sequence)
    found = geometry.template_structure(aatype, atoms, slice(0, 20))
    angles = np.degrees(np.arctan2(*found["torsion_angles_sin_cos"].transpose(2, 0, 1)))
    backbone = (
        [(-60, -45)] * 7 + [(80, 10), (-65, 150)] + [(-120, 130)] * 7 + [(55, 40), (-90, 0), (-80, 165), (-130, 70)]
    )
    errors = (angles - [(180, *pair, -60, 180, 180, 180) for pair in backbone] + 180) % 360 - 180
    errors *= found["torsion_angles_mask"]
    # Phi and psi have 3 degrees of noise. Omega gives a little, since each residue has an angle of its own at CA.
    np.testing.assert_array_less(np.abs(errors).max(axis=0), [3, 12, 12, 0.5, 0.5, 0.5, 0.5])
    assert found["torsion_angles_mask"].sum() == 58 + chemistry.CHI_EXISTS.sum()
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(atoms.positions[:, chemistry.CA], axis=0), axis=1), 3.8, atol=0.02
    )
    assert not found["torsion_angles_sin_cos"][0, 0].any()  # where the reference has rounding noise


def test_generated_data_is_known_without_its_mark_and_its_parts_may_lie_apart(root, paths, tmp_path):
    (root / GENERATED_MARK).unlink()
    words = [f"data.{key}={path.rename(tmp_path / key)}" for key, path in paths._asdict().items()]
    data = open_data(OPENFOLD, settings_of("openfold", *words).data)
    assert (data.train.count, data.validation.count) == (6, 3)
    assert {reason.code for reason in data.deviations} == {Deviation.GENERATED_DATA, Deviation.SAMPLE_SHAPE}
    with pytest.raises(InputError, match=r"set data\.chains_file too"):
        open_data(OPENFOLD, settings_of("openfold", *words[1:]).data)


def test_a_draw_follows_its_seed_and_has_the_stated_chances(generated):
    words = ("hparams.train_sequence_crop_size=12", "hparams.max_templates=3", "hparams.num_recycling_iters=3")
    source = opened(generated, *words).train
    stored = source.stored(0)
    length = len(source.chain(0, stored).sequence)
    samples = [source.finish(stored, Draw(0, seed, seed % 2)) for seed in range(200)]
    np.testing.assert_equal(source.finish(stored, Draw(0, 1, 1)), samples[1])
    assert [len(sample["msa_feat"]) for sample in (*samples[:2], source.read(0))] == [1, 2, 4]
    assert not np.array_equal(*samples[1]["bert_mask"])
    assert {sample["residue_index"][0] for sample in samples} == set(range(length - 11))
    assert np.bincount([len(sample["template_mask"]) for sample in samples]) == pytest.approx([50] * 4, abs=20)
    assert np.mean([sample["use_clamped_fape"] for sample in samples]) == pytest.approx(0.9, abs=0.06)
    chosen = np.concatenate([sample["bert_mask"] for sample in samples]) == 1
    shown = np.concatenate([sample["msa_feat"] for sample in samples])[..., :23].argmax(-1)
    true = np.concatenate([sample["true_msa"] for sample in samples])
    assert chosen.mean() == pytest.approx(0.15, abs=0.01) and (shown == true)[~chosen].all()
    assert (shown[chosen] == chemistry.MASK).mean() == pytest.approx(0.7, abs=0.04)


@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.integers(1, 8), st.integers(0, 5), st.booleans())
def test_clusters_are_those_of_a_literal_count(seed, rows, centres, start, reference_streams):
    random = np.random.RandomState(seed)
    tokens = random.choice([0, 1, 20, 21], (rows, 9)).astype(np.uint8)
    tokens[:, -1] = range(rows)
    msa = a3m.Msa(tokens, random.randint(3, size=tokens.shape).astype(np.int32))
    hparams = OpenFoldHparams(max_msa_clusters=centres, masked_msa_replace_fraction=0.4)
    whole, window = Clustering(msa, slice(0, 9), hparams, reference_streams).features(seed), slice(start, start + 3)
    order = np.concatenate([whole["true_msa"], whole["extra_msa"]])[:, -1]
    assert order[0] == 0 and sorted(order) == list(range(rows))

    masked = whole["msa_feat"][..., :23].argmax(-1)
    members = [[(row, msa.deletions[number])] for row, number in zip(masked, order, strict=False)]
    for number in order[centres:]:
        shared = ((masked == tokens[number]) & (masked < 21)).sum(axis=1)
        members[shared.argmax()].append((tokens[number], msa.deletions[number]))
    for features, cluster in zip(whole["msa_feat"], members, strict=True):
        letters, deletions = map(np.array, zip(*cluster, strict=True))
        np.testing.assert_allclose(features[:, 25:48], np.eye(23)[letters].mean(axis=0), atol=1e-5)
        np.testing.assert_allclose(features[:, 48], np.arctan(deletions.mean(axis=0) / 3) * 2 / np.pi, atol=1e-5)
    cropped = Clustering(msa, window, hparams, reference_streams).features(seed)
    np.testing.assert_equal(cropped, {name: array[:, window] for name, array in whole.items()})


def template_of(tmp_path, query, hit, moved=0):
    """The template that a hit on the chain AELMQKRGPVIYFTWCNDSH gives, if any."""
    sequence = "AELMQKRGPVIYFTWCNDSH"
    atoms = synthetic.structure(np.random.RandomState(0), sequence)
    atoms.positions[10:] += moved * atoms.mask[10:, :, None]
    entry = {"resolution": 2.0, "sequences": {"A": sequence}, "atoms": {"A": stored_atoms(Atoms(*atoms))}}
    (tmp_path / "ab").write_bytes(pickle.dumps({"1abc": entry}))
    candidate = templates.Candidate(Hit("1ABC_A", 10, 1.0, *hit), "1abc", "A")
    return next(templates.build([candidate], query, StructureFiles(tmp_path)), None)


def test_templates_keep_the_references_odd_cases(tmp_path):
    hit = ("WWWWWWWWWWWW", "LMQKRGPVIYFT")
    assert template_of(tmp_path, "A" * 14, hit).sequence == "MQKRGPVIYFT--L"  # the offset is -1
    assert template_of(tmp_path, "A" * 10, hit).sequence == "MQKRGPVIYF"
    assert template_of(tmp_path, "W" * 12, hit, moved=100) is None
    assert template_of(tmp_path, "W" * 12, (hit[0], "LMQKRGPVIYFU")).sequence == "LMQKRGPVIYFT"
    assert template_of(tmp_path, "W" * 12, (hit[0], "LMQKAGPVAYFT")) is None  # under 90% are the same
    assert realignment.aligned_pairs("MQKRAGPVIY", "AELMQKRGPVIYF")[3:5] == [(3, 6), (5, 7)]


def test_real_data_is_refused_at_once_without_the_aligner_and_generated_data_needs_none(root, monkeypatch):
    monkeypatch.setattr(realignment.importlib.util, "find_spec", lambda name: None)
    assert len(read_all(root)) == 9
    (root / GENERATED_MARK).unlink()
    with pytest.raises(InputError, match="pip install biopython"):
        opened(root)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_structure_file_that_names_a_global_is_refused_without_running_it(root, paths, tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = paths.dicts_dir / "00"
    file.write_bytes(pickle.dumps({**pickle.loads(file.read_bytes()), "0000": Payload()}, protocol))
    with pytest.raises(InputError, match=f"{file} asks to run code"):
        read_all(root)
    assert not (tmp_path / "ran").exists()


def cut(path, size):
    os.truncate(path, path.stat().st_size - size)


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def move_offset(index):
    index["000a_2"]["files"][0][1] = 10**12


DAMAGE = {
    "truncated database": (lambda paths: cut(paths.alignments_dir / "0.db", 1), r"0\.db is cut short.*000a_5"),
    "offset beyond the end": (lambda paths: edit_index(paths, move_offset), r"0\.db is cut .*super\.index.*000a_2"),
    "no alignments": (
        lambda paths: edit_index(paths, lambda index: index.pop("7bgg_A")),
        r"super\.index has no alignments for 7bgg_A",
    ),
    "missing database": (lambda paths: (paths.alignments_dir / "1.db").unlink(), r"1\.db is missing"),
    "truncated index": (lambda paths: cut(paths.index_file, 9), r"super\.index is cut short"),
    "odd index": (lambda paths: edit_index(paths, lambda index: index.update({"7bgg_A": 3})), r"super\.index is"),
    "fractional offset": (lambda paths: replace(paths.index_file, b'", 0, ', b'", 0.5, '), r"super\.index is"),
    "odd letter": (
        lambda paths: replace(paths.alignments_dir / "0.db", b"generated\n", b"generate\n*"),
        r"0\.db has damaged alignments for 000a_0",
    ),
    "missing structures": (lambda paths: (paths.dicts_dir / "bg").unlink(), "dicts/bg is missing"),
    "truncated structures": (lambda paths: cut(paths.dicts_dir / "bg", 99), "dicts/bg is"),
    "odd structures": (lambda paths: (paths.dicts_dir / "bg").write_bytes(pickle.dumps([])), "dicts/bg does not hold"),
    "damaged atoms": (lambda paths: replace(paths.dicts_dir / "bg", b"x\x9c", b"x\x9d"), "bg has damaged atoms"),
    "truncated table": (lambda paths: cut(paths.chains_file, 3), r"chains\.csv is damaged in line 46"),
    "odd date": (lambda paths: replace(paths.chains_file, b"2010-01", b"2010-13"), r"chains\.csv is damaged in line 2"),
    "missing successors": (lambda paths: paths.obsolete_file.unlink(), r"obsolete\.dat is missing"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_and_verified_with_the_files_name(root, paths, kind):
    damage, said = DAMAGE[kind]
    damage(paths)
    with pytest.raises(InputError, match=said) as caught:
        read_all(root)
    report = verify(OPENFOLD, root, quick=False, official=False, workers=1)
    assert not report["ok"] and report["bad_files"] == [str(caught.value.path)]


def test_verify_misses_the_initial_checkpoint_and_names_one_with_another_checksum(root):
    checkpoint = root / OPENFOLD.rules.checkpoint.name
    report = verify(OPENFOLD, root, quick=True, official=False, workers=1)
    assert report["ok"] and checkpoint.name in " ".join(report["unofficial_because"])
    checkpoint.write_bytes(b"other weights")
    assert verify(OPENFOLD, root, quick=False, official=False, workers=1)["bad_files"] == [str(checkpoint)]


@pytest.mark.parametrize(
    ("sequence", "kept"), [("A" * 8 + "WW", True), ("WW" + "A" * 9, False), ("AC" * 5, True), ("Y" + "W" * 5, False)]
)
def test_training_leaves_out_a_chain_that_is_over_four_fifths_one_letter(paths, sequence, kept):
    row = f"1e10_NA,1e10,NA,A,2001-01-01,,3,{len(sequence)},{sequence}"
    paths.chains_file.write_text(f"{','.join(tables.COLUMNS)}\n{row}\n")
    assert len(tables.ChainTable(paths).training_rows("2001-01-01")) == kept


def test_a_table_saved_by_a_spreadsheet_is_read_and_settings_narrow_the_splits(root, paths):
    replace(paths.chains_file, b"000a_2,000a,2,2,", b'\n"000a_2",000a,2,"2,\n3",')
    paths.chains_file.write_bytes(b"\xef\xbb\xbf" + paths.chains_file.read_bytes().replace(b"\n", b"\r\n"))
    edit_index(paths, lambda index: [index.pop(name) for name in ("000a_1", "7bgg_A")])
    (paths.dicts_dir / "bg").unlink()
    assert [source.count for source in opened(root, "data.filter_by_alignments=true").sources] == [5, 2]
    data = opened(root, "data.use_only_pdb_chain_ids=7bly_A,000a_4,000a_2")
    assert [source.name(i) for source in data.sources for i in range(source.count)] == ["000a_2", "000a_4", "7bly_A"]
    with pytest.raises(InputError, match="7bly_AAAAAAAAAAAAAAAA, which"):
        opened(root, "data.use_only_pdb_chain_ids=7bly_AAAAAAAAAAAAAAAA")
    with pytest.raises(InputError, match="train_max_pdb_release_date"):
        opened(root, "hparams.train_max_pdb_release_date=1990-01-01")


def test_the_tables_are_flushed_and_then_read_on_the_clock(root, paths, tmp_path, monkeypatch):
    assert set(map(str, paths.table_files)) <= set(opened(root).train.files())
    log, read_table, on_the_clock = RunFolder(tmp_path / "run").log, tables.ChainTable, []

    def noting(paths):
        on_the_clock.append(log.exists() and '"run_start"' in log.read_text())
        return read_table(paths)

    monkeypatch.setattr(tables, "ChainTable", noting)
    settings = {"data.dir": root, "data.stage_dir": tmp_path / "disk", "data.workers": 0, "warmup_batches": 0}
    api.train("openfold", settings, preset="mini", out=tmp_path / "run", max_steps=1, device="cpu")
    assert on_the_clock[-1] and sum(on_the_clock) == 1


@pytest.mark.slow
def test_staging_and_workers_do_not_change_a_run_on_two_ranks(generated, tmp_path):
    words = [f"data.dir={generated}", "seed=3", "max_epochs=2", "hparams.val_every_iters=2", "warmup_batches=0"]
    words += ["hparams.num_recycling_iters=1", "precision=fp32"]
    train("openfold", tmp_path / "plain", *words, "data.workers=0", launcher=launcher("torchrun", 2))
    words += ["data.workers=1", f"data.stage_dir={tmp_path}/disk"]
    train("openfold", tmp_path / "staged", *words, launcher=launcher("torchrun", 2))
    assert list(tmp_path.glob("disk/*/train-*"))
    plain, staged = (final_weights(tmp_path / name) for name in ("plain", "staged"))
    assert all(plain[name].equal(staged[name]) for name in plain)
    assert "no packed format" in mlhpc("data", "convert", "openfold", generated, tmp_path / "packed", status=2).stderr


@pytest.mark.parametrize("number", range(3))
def test_a_table_beyond_the_limit_is_refused_unread(number, root, paths):
    os.truncate(paths.table_files[number], 2**30 + 1)
    with pytest.raises(InputError, match=f"{paths.table_files[number].name} is larger than the limit"):
        open_data(OPENFOLD, settings_of("openfold", f"data.dir={root}").data)
