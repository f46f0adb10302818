"""Energy to solution: from the runs' own records, and from MLPerf Power logs."""

import csv
import io
import json
import random
import shutil

import pytest
from mlperf_logging.result_summarizer import result_summarizer

from mlhpc.formats.mllog import RunLog
from mlhpc.formats.usage import Usage
from mlhpc.submission import check, score
from tests.support.logs import ORIGIN_MS, found, system, write_launch, write_tree


def add_usage(folder, joules, sources=("rapl-package",)):
    for index, own in joules.items():
        with (folder / f"result_{index}.txt").open("a") as stream:
            RunLog(stream).usage(Usage(own, list(sources), 1000 + index))
    return folder


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as stream:
        log = RunLog(stream)
        for key, value, seconds in records:
            log.event(key, value, time_ms=ORIGIN_MS + round(1000 * seconds))


def steady(watts, seconds, step=1):
    readings = [("power_reading", watts, second) for second in range(step, seconds + 1, step)]
    return [("power_measurement_start", None, 0), *readings, ("power_measurement_stop", None, seconds)]


def add_power(folder, watts=500, nodes=2):
    for run in range(5):
        for node in range(nodes):
            write_records(folder / f"power/result_{run}/node_{node}.txt", steady(watts, 60))
    return folder


def test_energy_is_the_mean_of_the_runs_that_the_time_kept_and_is_labelled(tmp_path, cli):
    folder = add_usage(write_launch(tmp_path, "tts"), {0: 9e6, 1: 1000, 2: 2000, 3: 6000, 4: 1})
    (result,) = cli("score", folder, "--json").json["results"]
    assert (result["energy_joules"], result["energy_sources"]) == (3000, ["rapl-package"])
    assert (result["peak_host_memory_bytes"], result["peak_device_memory_bytes"]) == (1004, None)
    assert [run["energy_joules"] for run in result["runs"]] == [9e6, 1000, 2000, 6000, 1]
    text = cli("score", folder).out
    assert "normalised min  estimated kJ" in text and "software estimate (rapl-package)" in text
    (row,) = csv.DictReader(io.StringIO(cli("score", folder, "--csv").out))
    assert (row["energy_joules"], row["mlperf_power_joules"]) == ("3000.0", "")
    assert cli("score", folder / "result_2.txt", "--json").json["results"][0]["energy_joules"] == 2000
    checked = cli("check", folder).out
    assert "compliance pass" in checked and "package pass" in checked and "kJ" not in checked


def test_a_throughput_has_the_sum_of_its_instances(tmp_path):
    (result,) = score(add_usage(write_launch(tmp_path, "throughput"), dict.fromkeys(range(5), 10.0)))
    assert result.usage.energy_joules == 50


@pytest.mark.parametrize("odd", [None, 0, -1, "9", True, [1], float("nan"), 10**400, "other sources"])
def test_energy_is_absent_unless_every_kept_run_has_it_from_the_same_sources(tmp_path, cli, odd):
    folder = write_launch(tmp_path, "tts")
    assert "kJ" not in cli("score", folder).out
    add_usage(folder, {0: 5, 1: 5, 3: 5, 4: 5}, ["rapl-package", "nvml-gpu"])
    add_usage(folder, {2: 5 if odd == "other sources" else odd}, ["nvml-gpu"])
    (result,) = cli("score", folder, "--json").json["results"]
    assert (result["energy_joules"], result["warnings"]) == (None, ["energy-partial"])
    assert result["findings"][0]["file"].endswith("result_2.txt")


@pytest.mark.parametrize("seed", range(4))
def test_power_logs_give_the_figures_of_mlcommons_summariser(tmp_path, seed):
    chance = random.Random(seed)
    runs = [{"minutes": chance.uniform(1, 2)} for _ in range(5)]
    runs[3] |= {"quality": 0.5, "status": "aborted"} if seed % 2 else {}
    folder = write_tree(tmp_path, runs=runs)
    (folder / "scaling.json").write_text(json.dumps({"scaling_factor": 1 + seed / 10}))
    for run in range(5):
        for node in range(2):
            records = [("power_measurement_start", None, -1), ("conversion_eff", chance.uniform(0.8, 1), 0)]
            records += [("power_reading", chance.uniform(300, 900), chance.uniform(-5, 130)) for _ in range(150)]
            records += [("power_measurement_stop", None, 125)] * (chance.random() < 0.7)
            chance.shuffle(records)
            write_records(folder / f"power/result_{run}/node_{node}.txt", records)
        switch = [("conversion_eff", 0.9, 0), ("interconnect_power_est", chance.uniform(50, 99), 0)]
        write_records(folder / f"power/result_{run}/sw_0.txt", chance.sample(switch, 2))
    (result,) = score(folder)
    _, by_run, _, joules, _ = result_summarizer._compute_strong_score_standalone(
        "deepcam", "anvil", True, str(folder), "hpc", "3.0.0", return_full_scores=True
    )
    assert result.mlperf_power_joules == pytest.approx(joules, rel=1e-12)
    assert {str(run.path): run.mlperf_power_joules for run in result.runs if run.valid} == pytest.approx(by_run)
    assert result.usage.energy_joules is None


def test_whole_power_logs_draw_no_finding_and_shared_nodes_have_no_total(tmp_path, cli):
    folder = add_power(write_launch(tmp_path / "own", "throughput", minutes=1))
    (result,) = check(folder)
    assert (result.mlperf_power_joules, result.findings) == (5 * 2 * 500 * 60, [])
    assert "MLPerf Power kJ" in cli("score", folder).out
    assert score(folder / "result_1.txt")[0].mlperf_power_joules == 2 * 500 * 60
    halves = {"number_of_nodes": 1, "accelerators_per_node": 2, "described": system(3), "minutes": 1}
    (result,) = score(add_power(write_launch(tmp_path / "shared", "throughput", **halves), nodes=1))
    assert result.mlperf_power_joules is None and "share nodes" in found(result, "power-invalid")[0].message


DAMAGE = {
    "no power log": lambda file: shutil.rmtree(file.parent),
    "switches number 1 and": lambda file: file.unlink(),
    "no MLLOG": lambda file: file.write_text(""),
    "cut short": lambda file: file.write_text(file.read_text()[:-20]),
    "no power_measurement_start": lambda file: write_records(file, steady(500, 60)[1:]),
    "more than one": lambda file: write_records(file, [*steady(500, 60), ("power_measurement_start", None, 70)]),
    "not a number of watts": lambda file: write_records(file, steady(None, 60)),
    "no power_reading": lambda file: write_records(file, steady(500, 0)),
    "conversion_eff is 94": lambda file: write_records(file, [("conversion_eff", 94, 0), *steady(500, 60)]),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_power_log_is_named_and_costs_the_energy_but_not_the_time(tmp_path, said):
    folder = add_power(write_launch(tmp_path, "tts", minutes=1))
    DAMAGE[said](folder / "power/result_2/node_1.txt")
    (result,) = score(folder)
    (finding,) = result.findings
    assert (finding.code, result.passed, result.mlperf_power_joules) == ("power-invalid", True, None)
    assert said in finding.message and "result_2" in str(finding.file)


@pytest.mark.parametrize(("records", "said"), [(steady(500, 60, 5), "12 readings"), (steady(500, 30), "do not cover")])
def test_thin_readings_warn_and_still_count(tmp_path, records, said):
    folder = add_power(write_launch(tmp_path, "tts", minutes=1))
    write_records(folder / "power/result_2/node_1.txt", records)
    (result,) = score(folder)
    assert result.mlperf_power_joules == pytest.approx(60_000) and said in found(result, "power-sparse")[0].message
