"""`mlhpc translate openfold`, which turns the reference's iterations into updates."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.openfold.benchmark import learning_rate
from mlhpc.benchmarks.openfold.settings import DATA_PARTS, OpenFoldHparams
from mlhpc.benchmarks.openfold.spec import OPENFOLD
from mlhpc.benchmarks.openfold.translation import FLAGS, TRANSLATOR
from mlhpc.core.translate.argv import by_name
from mlhpc.core.translate.from_log import Log
from mlhpc.core.translate.tables import Translation
from mlhpc.errors import InputError
from tests.support.commands import shared

PATH_FLAGS = ("pdb_mmcif_chains_filepath", "pdb_obsolete_filepath", "pdb_mmcif_dicts_dirpath", "pdb_alignments_dirpath")


def translated(line):
    translation = Translation(OPENFOLD)
    TRANSLATOR.command(translation, shlex.split(line))
    translation.stop_if_refused()
    return translation


def test_every_flag_of_the_specification_has_a_rule():
    table = shared("spec/openfold.md").read_text().partition("| Flags (each after")[2].partition("\n## ")[0]
    cells = re.sub(r"\[.*?\]", "", " ".join(line.split("|")[1] for line in table.splitlines()[2:] if line))
    names = re.findall(r"`(\w+)", cells)
    assert len(names) > 20 and {f"--{name}" for name in names} <= set(by_name(FLAGS))


@given(st.integers(1, 6), st.integers(0, 40), st.sampled_from([0, 1e-5, 0.004]))
def test_each_update_gets_the_references_rate_or_a_warning_bounds_the_error(accumulation, warmup, start):
    flags = f"--gradient_accumulation_iters {accumulation} --warmup_lr_iters {warmup} --warmup_lr_init {start}"
    translation = translated(f"{flags} --base_lr 0.002")
    ours = OpenFoldHparams(**{key[8:]: value for key, value in translation.values.items() if key[:8] == "hparams."})
    errors = []
    for update in range(45):
        iteration = (update + 1) * accumulation
        rate = 0.002 if iteration > warmup else start + (0.002 - start) * (iteration - 1) / max(warmup - 1, 1)
        errors.append(abs(learning_rate(ours, update) - rate))
    bound = re.search(r"rate is off by up to (\S+)", " ".join(translation.warnings))
    assert max(errors) == pytest.approx(float(bound[1]) if bound else 0, rel=0.05, abs=1e-10)
    assert not bound or warmup % accumulation


def test_periods_and_lengths_become_updates_and_epochs():
    exact = translated("--gradient_accumulation_iters 2 --val_every_iters 80 --num_train_iters 240 --initialize_p x.pt")
    assert (exact.values["hparams.val_every_iters"], exact.values["max_epochs"], exact.warnings) == (40, 3, [])
    odd = translated("--gradient_accumulation_iters 3 --num_train_iters 100")
    assert [odd.values[key] for key in ("hparams.val_every_iters", "max_epochs", "max_steps")] == [13, 3, 99]
    assert all(said in " ".join(odd.warnings) for said in ("not exact", "val_every_iters=40", "max_steps", "open"))
    assert translated("--checkpoint_every_iters 80 --keep_last_checkpoints 1").values["checkpoint.every"] == 2
    with pytest.raises(InputError, match=r"(?s)--precision.*--num_train_iters"):
        translated("--num_train_iters many --precision fp8")


def test_the_four_paths_become_one_root_where_they_lie_as_published():
    line = " ".join(
        f"--{flag} '/my data/{place}/'" for flag, place in zip(PATH_FLAGS, DATA_PARTS.values(), strict=True)
    )
    assert translated(line).document()["data"] == {"dir": "/my data"}
    apart = translated(f"{line} --pdb_alignments_dirpath /raid").document()["data"]
    assert set(apart) == set(DATA_PARTS) and apart["alignments_dir"] == "/raid"


@pytest.mark.parametrize(("ours", "batch", "warmup"), [({}, 192, 5), ({"effective_batch_size": 96}, 96, 10)])
def test_only_the_references_logs_leave_accumulation_out(ours, batch, warmup):
    logged = {"global_batch_size": 96, "gradient_accumulation_steps": 2, "opt_base_learning_rate": 0.001, **ours}
    logged |= {"opt_learning_rate_warmup_steps": 10, "val_every_iters": 40}
    translation = Translation(OPENFOLD)
    TRANSLATOR.log(translation, Log("result_0.txt", [(key, value, {}) for key, value in logged.items()]))
    config = translation.document()
    assert (config["global_batch_size"], config["hparams"]["warmup_lr_iters"]) == (batch, warmup)
    assert config["hparams"]["val_every_iters"] == 40
