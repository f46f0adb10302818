"""Conversions in this process: of changed sources, and of frames in ASE's formats."""

import json
import lzma
import os
import shutil

import ase.io
import h5py
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixBondLength

from mlhpc.benchmarks.oc20 import data as oc20
from mlhpc.benchmarks.oc20.convert import CONVERTER
from mlhpc.core.config import registry
from mlhpc.core.data.conversion import Conversion
from mlhpc.data_prep import convert as conversion
from mlhpc.errors import InputError
from tests.support.data import contents, opened

FORCES = np.array([[0, 0, 0.5], [0, 0.25, -0.5], [0.125, 0, 0]])


def convert(name, source, root, **options):
    return conversion.convert(registry.find(name), source, root, Conversion(**options), workers=1)


def replace_keeping_size_and_time(path, other):
    status = path.stat()
    path.write_bytes(other.read_bytes())
    assert path.stat().st_size == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda root: shutil.copy(*sorted(root.glob("train/*"))[:2]),
        lambda root: replace_keeping_size_and_time(*sorted(root.glob("validation/*"))[:2]),
        lambda root: os.utime(root / "stats.h5"),
    ],
    ids=["a sample", "a sample with its old time", "the statistics"],
)
def test_a_conversion_whose_source_has_changed_is_refused_and_left_alone(change, official, tmp_path):
    source, made = official("deepcam"), tmp_path / "packed"
    convert("deepcam", source, made)
    assert convert("deepcam", source, made)["jobs_done_now"] == 0
    before = contents(made)
    change(source)
    with pytest.raises(InputError, match="so it holds old samples"):
        convert("deepcam", source, made)
    assert contents(made) == before


def test_a_conversion_by_the_first_release_goes_on_unless_its_source_is_newer(official, tmp_path):
    source, made = official("cosmoflow"), tmp_path / "packed"
    convert("cosmoflow", source, made)
    making = json.loads((made / "making.json").read_text())
    del making["source_state"]
    (made / "making.json").write_text(json.dumps(making))
    assert convert("cosmoflow", source, made)["jobs_done_now"] == 0
    os.utime(next(source.glob("train/*")), (2**32, 2**32))
    with pytest.raises(InputError, match="so it holds old samples"):
        convert("cosmoflow", source, made)


def frames(pbc=True):
    made = []
    for step in range(2):
        atoms = Atoms("PtOH", [(0, 0, 4), (0, 0, 6 + step / 8), (1, 0, 6.5)], cell=[4, 4, 12] if pbc else None, pbc=pbc)
        atoms.constraints = [FixAtoms([0])]
        atoms.calc = SinglePointCalculator(atoms, forces=FORCES)
        made.append(atoms)
    return made


@pytest.mark.parametrize("name", ["random7.extxyz.xz", "a b@1.xyz.gz", "md.traj", "set.db", "set.json"])
def test_frames_convert_from_whatever_ase_reads_without_a_list(name, tmp_path, capfd):
    source = tmp_path / "raw"
    source.mkdir()
    ase.io.write(source / f"plain-{name.replace('@', '')}", frames())
    next(source.iterdir()).rename(source / name)
    for stray in ("README.md", "system.txt", "notes.json", "Thumbs.db"):
        (source / stray).write_text("random7,-1.0\n")
    before = contents(source)
    convert("oc20", source, tmp_path / "made")
    made = oc20.FrameSource(tmp_path / "made")
    assert made.count == 2 and contents(source) == before
    assert "passing over 2 files in which ASE finds no forces" in capfd.readouterr().err
    np.testing.assert_equal(made.read(1)["force"], FORCES)  # that of the fixed atom too
    assert made.read(1)["fixed"].tolist() == [True, False, False]


def test_a_molecule_gets_no_edges_to_its_images_and_only_fixed_atoms_count_as_fixed(tmp_path):
    (tmp_path / "raw").mkdir()
    molecule = frames(pbc=False)[0]
    molecule.constraints = [FixBondLength(1, 2)]
    ase.io.write(tmp_path / "raw" / "molecule.traj", molecule)
    convert("oc20", tmp_path / "raw", tmp_path / "made")
    sample = oc20.FrameSource(tmp_path / "made").read(0)
    assert sample["edge_index"].shape == (2, 6) and not sample["cell_offsets"].any() and not sample["fixed"].any()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"1\n\nH 0 0 0\n", "it has no forces"),
        (b"", "has no frames"),
        (b"999999999\n\n" + b"H 0 0 0\n" * 10, "it states 999,999,999 atoms, and the limit is 32,767"),
        (b"1\n" + b"x" * 10**6, "a line is above the limit"),
    ],
    ids=["no forces", "empty", "too many atoms", "a long line"],
)
def test_a_bad_file_of_frames_is_named_with_its_fault(content, said, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "0.extxyz.xz").write_bytes(lzma.compress(content, preset=0))
    with pytest.raises(InputError, match=f"0.extxyz.xz .*{said}"):
        convert("oc20", tmp_path / "raw", tmp_path / "made")


def test_a_file_beside_its_packed_form_counts_once_unless_they_differ(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "0.extxyz").write_bytes(b"1\n\nH 0 0")
    (raw / "0.extxyz.xz").write_bytes(lzma.compress(b"1\n\nH 0 0 0\n"))
    assert CONVERTER.find(raw) == [raw / "0.extxyz.xz"]
    (raw / "0.extxyz").write_bytes(b"1\n\nO 0 0 0\n")
    with pytest.raises(InputError, match="would count as one file, but differ"):
        convert("oc20", raw, tmp_path / "made")


def test_a_universe_beyond_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "raw").mkdir()
    with h5py.File(tmp_path / "raw" / "univ.hdf5", "w") as file:
        file.create_dataset("full", (10**5,) * 3 + (4,), "u2", chunks=(8, 8, 8, 4))
    with pytest.raises(InputError, match="above the limit of 4,096 cells a side"):
        convert("cosmoflow", tmp_path / "raw", tmp_path / "made")


@pytest.mark.parametrize(
    ("name", "files", "said"),
    [
        ("deepcam", ["train/data-0.npy", "train/label-0.npy"], r"2 \*.npy files such as data-0.npy. That is NVIDIA's"),
        ("cosmoflow", ["train/0_data.npy.gz"], "such as 0_data.npy.gz. That is NVIDIA's"),
        ("cosmoflow", ["set.tar"], r"no folder train/ \(it holds 1 \*.tar file such as set.tar\)"),
        ("oc20", ["train/data.0000.aselmdb"], "mlhpc data convert oc20 .* such as data.0000.aselmdb"),
        ("oc20", ["random1.traj"], "mlhpc data convert oc20 .* such as random1.traj"),
    ],
)
def test_a_refusal_says_what_the_folder_does_hold(name, files, said, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(b"x")
    with pytest.raises(InputError, match=said):
        opened(name, tmp_path)


def test_a_list_of_frames_that_comes_after_the_conversion_counts_as_a_change(tmp_path):
    source, made = tmp_path / "raw", tmp_path / "made"
    source.mkdir()
    ase.io.write(source / "0.extxyz", frames())
    convert("oc20", source, made)
    (source / "0.txt").write_text("random1,frame0,-1.5\nrandom1,frame1,-1.5\n")
    with pytest.raises(InputError, match="so it holds old samples"):
        convert("oc20", source, made)


def test_the_folders_within_a_split_join_it(tmp_path):
    for folder in ("train", "train/first", "train/second/relaxed", "val/third"):
        (tmp_path / "raw" / folder).mkdir(parents=True)
        ase.io.write(tmp_path / "raw" / folder / "frames.traj", frames())
    convert("oc20", tmp_path / "raw", tmp_path / "made")
    assert [source.count for source in opened("oc20", tmp_path / "made").sources] == [6, 2]
