import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlhpc.cli.main import main
from mlhpc.formats.logs import Record
from mlhpc.report import charts, results
from mlhpc.report.results import epochs, instances, scaling, sources, summary, traces
from mlhpc.report.results.groups import ChartGroup, by_benchmark
from mlhpc.submission import check
from tests.report.conftest import PHONE, column, text, texts
from tests.support import logs as writing
from tests.support.commands import REPOSITORY, shared

FORMATS = REPOSITORY / "tests" / "formats"
MARKUP = """</title></script></svg><img src="nowhere.png" onerror="alert(1)"><b id=planted>&amp;'"""
GENERATED = ["the data is generated"]


def entry_at(path, metric=None):
    (entry,) = sources.gather([path], metric).entries
    return entry


def record(key, value, **metadata):
    fields = {"time_ms": writing.ORIGIN_MS + 10**7, "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(fields)}\n"


def records(*events):
    """Each is (second, key), or has a value and metadata too."""
    full = ((*event, None, {})[:4] if len(event) == 2 else event for event in events)
    return [Record(index, index, 1000 * at, key, value, about) for index, (at, key, value, about) in enumerate(full)]


def epoch(number, start, stop, key="epoch"):
    return (start, f"{key}_start", None, {"epoch_num": number}), (stop, f"{key}_stop", None, {"epoch_num": number})


@pytest.mark.slow
@pytest.mark.usefixtures("scored_once")
def test_every_published_result_opens_in_a_browser_with_its_score_and_verdict(published, tmp_path, visit, monkeypatch):
    monkeypatch.setattr(sources, "MOST_FOR_WHOLE_CHECK", 0)  # test_published.py runs MLCommons' checkers on these
    expected = json.loads(shared("real/results/expected.json").read_text())["folders"]
    assert len(expected) == 32
    everything = sources.Material()
    for index, (folder, known) in enumerate(expected.items()):
        material, out = sources.gather([published / folder]), tmp_path / "report.html"
        results.save(material, out)
        assert out.stat().st_size < 3e6
        page = visit(out, PHONE if index % 2 else 1280)
        selectors = (".tiles dd", "summary code", ".verdict", ".plot path", "#instances rect:not(.staging)", ".band")
        tiles, codes, verdicts, lines, bars, band = texts(page, *selectors)
        minutes = float(tiles[0].removesuffix(" min").replace(",", ""))
        assert minutes == pytest.approx(known.get("tts_minutes") or known["ttta_minutes"], rel=1e-3)
        assert set(known["errors"] + known["warnings"]) <= set(codes)
        fails = "fails the convergence test" in verdicts[0]
        assert fails == bool(known["rcp"] and known["rcp"]["verdict"] == "fail")
        logs = known["scored_logs"] + known.get("pruned_logs", 0)
        assert len(lines) == 2 * logs and band
        assert len(bars) == (logs if known["metric"] == "throughput" else 0)
        (entry,) = material.entries
        for member in entry.typical:
            assert member.seconds == pytest.approx(60 * member.run.minutes)
            assert member.trace.seconds(traces.TRAINING) > 2 * member.trace.seconds(traces.OTHER)
        entry.anchor = f"result-{index}"
        everything.entries.append(entry)
    results.save(everything, out)
    assert out.stat().st_size < 3e6
    assert "Strong scaling: NVIDIA" in text(visit(out, PHONE))


def test_tables_sort_and_filter_and_links_open_their_result(tmp_path, show):
    for name, minutes in (("slow", 200), ("quick", 0.5), ("usual", 9)):
        writing.write_launch(tmp_path / "all" / name, "tts", [{"minutes": minutes}] * 5)
    writing.write_launch(tmp_path / "all" / "few", "tts", 2)
    writing.write_launch(tmp_path / "all" / "night", "throughput", 12)
    page, scores = show(tmp_path / "all"), "Scores: time to solution"
    for order in (["quick", "usual", "slow", "few"], ["slow", "usual", "quick", "few"]):
        page.get_by_role("button", name="Time to solution").click()
        assert column(page, scores, 1) == order
    assert not page.get_by_role("searchbox").is_visible()
    page.get_by_role("link", name="night").first.click()
    page.get_by_role("searchbox").fill("RESULT_11 valid")
    assert page.locator("[open] [aria-label=Runs] tbody tr:visible th").all_text_contents() == ["result_11"]
    assert text(page, "output") == "1 of 12 rows"


def test_markup_stays_text_wherever_it_comes_from(tmp_path, show):
    described = writing.system(submitter=MARKUP, system_name=MARKUP, framework=MARKUP)
    folder = writing.write_launch(
        tmp_path / MARKUP.replace("/", ""), "throughput", described=described, opt_name=MARKUP, reasons=[MARKUP]
    )
    launch = json.loads((folder / "launch.json").read_text())
    launch["instances"][0] |= {"hosts": [MARKUP], "log": "result_0.txt", "status": MARKUP, "reason": MARKUP}
    (folder / "launch.json").write_text(json.dumps(launch))
    other = writing.write_log(tmp_path / "other.txt", submission_org=MARKUP + "\ud800\x00")
    strange = writing.write_log(tmp_path / "strange.txt", submission_benchmark=MARKUP)
    assessment = tmp_path / "assessment.json"
    planted = (FORMATS / "assessment-1" / assessment.name).read_text().replace("A slow rank", json.dumps(MARKUP)[1:-1])
    assessment.write_text(planted)
    for paths in ([folder], [other], [strange], [assessment], [folder, other, strange, assessment]):
        page = show(*paths, width=PHONE)
        assert MARKUP in text(page)
        assert page.locator("img, #planted, script:not(body > script)").count() == 0


def test_generated_data_is_said_beside_every_chart_and_is_not_held_against_the_reference(tmp_path, show):
    trial = writing.write_launch(tmp_path / "trial", "throughput", reasons=GENERATED, submission_division="open")
    page = show(trial)
    assert "generated data" in page.title()
    captions = page.locator("figcaption").all_text_contents()
    assert len(captions) == 5 and all("generated data" in caption for caption in captions)
    assert text(page, ".verdict").startswith("Not comparable with the reference")
    assert page.locator(".reference").count() == 0

    page = show(trial, writing.write_launch(tmp_path / "real", "throughput"))
    assert column(page, "Scores: throughput", 1) == ["trial generated data", "real"]
    assert "cannot be ranked" in text(page) and "trial (generated data)" in text(page, ".legend")


@pytest.mark.parametrize(
    ("runs", "tone", "headline", "detail"),
    [
        ({"epochs": 7}, "good", "Converges like the reference.", "no fewer than 6.309"),
        ({"epochs": 6}, "bad", "so it fails the convergence test", "reference takes 6.944"),
        ({"epochs": 14}, "warn", "Needs 102% more epochs", "only costs time"),
        ({"epochs": 12, "global_batch_size": 256}, "warn", "Needs 54% more epochs", "interpolated"),
        ({"epochs": 6, "submission_division": "open"}, "warn", "fewer epochs than the reference.", "only a guide"),
        ({"global_batch_size": 4096}, "bad", "Fails the convergence test.", "above the largest reference point"),
        ({"quality": 0.5}, "bad", "No verdict.", "No run reached the target"),
        ({"reasons": ["hparams.data_samples is not the reference's"]}, "good", "Converges like", "7 epochs"),
    ],
)
def test_the_verdict_on_convergence_is_in_plain_words(tmp_path, runs, tone, headline, detail):
    said = epochs.words(entry_at(writing.write_launch(tmp_path, "throughput", **runs)))
    assert said.tone == tone and headline in said.headline and detail in said.detail


def test_each_second_has_one_phase_and_waiting_is_not_staging():
    trace = traces.trace(
        records(
            (0, "init_start"),
            (2, "staging_start"),
            (12, "staging_stop", None, {"waited_seconds": 7}),
            (13, "run_start"),
            *epoch(1, 14, 24),
            *epoch(1, 14.2, 24.2),  # another rank's echo
            *epoch(1, 21, 24, "eval"),
            (24, "eval_error", 0.5, {"epoch_num": 1}),
            *epoch(2, 24, 26, "save"),
            *epoch(2, 26, 36),
            *epoch(1.5, 27, 38, "eval"),  # beside training, which it outlasts
            (38, "run_stop"),
            (39, "eval_error", 0.1, {"epoch_num": 3}),
        ),
        "eval_error",
    )
    assert {phase: trace.seconds(phase) for phase in trace.phases} == {
        traces.START_UP: 3,
        traces.EARLY_STAGING: 3,
        traces.WAITING: 7,
        traces.TRAINING: 17,
        traces.EVALUATION: 5,
        traces.SAVING: 2,
        traces.OTHER: 1,
    }
    assert trace.points == [(1, 11, 0.5)]


def test_a_resumed_run_has_one_curve_on_a_clock_without_the_break():
    def quality(at, number, value):
        return at, "eval_error", value, {"epoch_num": number}

    killed = [(0, "init_start"), (1, "run_start"), quality(11, 1, 0.5), quality(21, 2, 0.4)]
    again = [(900, "init_start"), (901, "mlhpc_resumed"), (902, "run_start"), quality(912, 2, 0.3), (913, "run_stop")]
    trace = traces.trace(records(*killed, *again), "eval_error")
    assert trace.points == [(1, 10, 0.5), (2, 30, 0.3)]
    assert (trace.seconds(*traces.TIMED), trace.seconds(traces.START_UP)) == (31, 3)


def test_a_run_is_held_to_the_target_that_it_was_last_given(tmp_path):
    log = writing.write_log(tmp_path / "mllog.txt", quality=0.6, reasons=["the target is 0.5, not 0.82"])
    assert entry_at(log).target.value == 0.5
    standing = {"official": False, "reasons": ["the target is 0.75, not 0.82"]}
    log.write_text(
        log.read_text() + record("init_start", None) + record("mlhpc_resumed", {}) + record("mlhpc_run", standing)
    )
    assert (entry_at(log).target.value, entry_at(log).epochs) == (0.75, None)


@pytest.mark.parametrize(("quality", "missed"), [(0.9, False), (0.7, True)])
def test_a_resumed_run_is_said_to_miss_its_target_only_if_it_did(quality, missed, tmp_path):
    log = writing.write_log(tmp_path / "mllog.txt", quality=0.6, status="aborted")
    last = record("eval_accuracy", quality, epoch_num=99)
    again = [record("init_start", None), record("mlhpc_resumed", {}), record("run_start", None), last]
    again.append(record("run_stop", None, status="aborted" if missed else "success"))
    log.write_text(log.read_text() + "".join(again))
    codes = {group[0].code for group in summary.findings(entry_at(log))}
    assert "resumed" in codes and ("not-converged" in codes) == missed


def test_the_timeline_names_stragglers_with_their_cause_and_marks_pruned_runs(tmp_path):
    runs = [{"minutes": 7}] * 8 + [{"minutes": 7, "start": 30}, {"minutes": 14}, {"minutes": 10, "epochs": 10}]
    folder = writing.write_launch(tmp_path, "throughput", runs)
    writing.write_log(folder / "pruned_results" / "result_11.txt", seed=99, minutes=40)
    writing.write_log(folder / "pruned_results" / "result_12.txt", seed=98, minutes=1, status=None)
    timeline = instances.timeline(entry_at(folder))
    kinds = {row.label: row.bars[0].kind for row in timeline.chart.rows if row.bars[0].kind != "c0"}
    assert kinds == {"result_9": "straggler", "result_10": "straggler", "result_11": "pruned", "result_12": "failed"}
    assert "result_9 (epochs took 100% longer); result_10 (10 epochs against 7)" in timeline.text
    assert "1 ended up to 3 min after" in timeline.text


def test_strong_scaling_joins_only_the_sizes_of_one_machine(tmp_path):
    for name, nodes, minutes in (("anvil_n2", 2, 40), ("anvil_n8", 8, 20), ("hammer_n4", 4, 5)):
        described = writing.system(nodes)
        writing.write_tree(tmp_path, name=name, described=described, minutes=minutes, number_of_ranks=4 * nodes)
    (series,) = scaling.series(ChartGroup(sources.gather([tmp_path]).entries))
    assert [(size.units, size.speed_up, size.efficiency) for size in series.sizes] == [(8, 1, 1), (32, 2, 0.5)]


def test_a_sweep_over_sizes_has_a_curve_even_with_too_few_runs_for_a_score(tmp_path):
    (tmp_path / "sweep.json").write_text('{"format": 1, "ranks": [1, 2, 4]}')
    for ranks, minutes in ((1, 12), (2, 6), (4, 4)):
        writing.write_launch(
            tmp_path / f"ranks-{ranks}", "tts", 1, minutes=minutes, number_of_ranks=ranks, opt_lr=ranks
        )
    (series,) = scaling.series(ChartGroup(sources.gather([tmp_path]).entries))
    assert [(size.efficiency, size.basis) for size in series.sizes] == [
        (1, "one run"),
        (1, "one run"),
        (0.75, "one run"),
    ]


def test_two_runs_are_compared_by_the_settings_that_differ(tmp_path, show):
    before, after = (shutil.copytree(FORMATS / "run-1", tmp_path / name / "run") for name in ("before", "after"))
    config = after / "config.yaml"
    config.write_text(config.read_text().replace("base_lr: 0.003", "base_lr: 0.006"))
    page = show(before, after, before / "mllog.txt")
    assert page.locator("[aria-label='Settings that differ'] :is(th, td)").all_text_contents() == [
        *("Setting", "before/run", "after/run"),
        *("hparams.lr_schedule.base_lr", "0.003", "0.006"),
    ]
    assert "stopped short of its target: max_epochs was reached" in text(page)


def test_a_plug_in_is_reported_by_its_own_log_and_beside_the_benchmark_whose_target_it_keeps(tmp_path):
    target = {"key": "eval_accuracy", "metric": "IoU", "value": 0.82, "higher_is_better": True}
    standing = {"official": False, "reasons": ["a plug-in"], "rules": {"target": target, "runs": 3}}
    log = writing.write_log(tmp_path / "mine.txt", submission_benchmark="slimcam", mlhpc_run=standing)
    (group,) = by_benchmark(sources.gather([log, writing.write_log(tmp_path / "theirs.txt")]).entries)
    assert (group.title, group.entries[0].minutes) == ("slimcam and DeepCAM", 10)
    assert "no reference runs" in epochs.words(group.entries[0]).headline
    assert summary.differences(group).keys == ["benchmark"]


def test_a_sweep_is_ranked_and_its_points_are_named_by_their_settings(tmp_path, show):
    sweep = shutil.copytree(REPOSITORY / "tests" / "launch" / "samples" / "grid-1", tmp_path / "sweep")
    launch = json.loads((REPOSITORY / "tests/launch/samples/sweep-1/ranks-2/launch.json").read_text())
    for point, seconds in (("point-0", 600), ("point-1", 60)):
        writing.write_runs(sweep / point, 1, benchmark="cosmoflow", minutes=seconds / 60, reasons=GENERATED)
        launch["instances"] = [launch["instances"][0] | {"seconds": seconds, "epochs": 8}]
        (sweep / point / "launch.json").write_text(json.dumps(launch))
    page = show(sweep, width=PHONE)
    assert text(page, "h1") == "CosmoFlow: sweep over base_lr generated data"
    assert (column(page, "Ranking", 2), column(page, "Ranking", 4)) == (["0.01", "0.0001"], ["60 s", "10 min"])
    assert page.locator(".legend").first.locator("li").all_text_contents() == ["base_lr=0.01", "base_lr=0.0001"]
    assert "too-few-runs" not in text(page)


def test_assessments_feeds_energy_and_memory_appear_where_present(tmp_path, show):
    log = writing.write_log(tmp_path / "all" / "run" / "mllog.txt")
    assert show(log).locator("#usage, #assessment, #storage-feed").count() == 0
    usage = {"format": 1, "energy_joules": 2500, "energy_sources": ["RAPL"], "peak_host_memory_bytes": 3e9}
    log.write_text(log.read_text() + record("mlhpc_usage", usage))
    for name in ("assessment-1", "feed-1"):
        shutil.copytree(FORMATS / name, tmp_path / "all" / name)
    page = show(tmp_path / "all", FORMATS / "assessment-1", width=PHONE)
    assert all(part in text(page, "#usage") for part in ("2.5 kJ", "RAPL", "3 GB", "not MLPerf Power"))
    assert "device" not in text(page, "#usage")
    assert column(page, "Assessments", 3) == ["0.62 fair"] * 2
    assert "Fault: A slow rank" in text(page, "#assessment")
    assert "keeps 3 accelerators at least 70% busy" in text(page, "#storage-feed")
    page = show(log, writing.write_log(tmp_path / "unmetered.txt"))
    assert column(page, "Energy and memory", 2) == ["2.5 kJ", "\N{EN DASH}"]


def test_a_bench_shows_its_sizes_its_slow_node_and_its_verdict(show):
    page = show(FORMATS / "bench-1", width=PHONE)
    assert column(page, "Sizes", 3) == ["4", "8", "12"] and page.locator("#bench figure").count() == 3
    assert all(
        part in text(page, "#bench") for part in ("the node n3 takes", "passed against the baseline", "Storage was not")
    )


@pytest.mark.parametrize("most", [0, 100])
def test_the_findings_are_those_of_the_check_at_any_size(tmp_path, monkeypatch, most):
    monkeypatch.setattr(sources, "MOST_FOR_WHOLE_CHECK", most)
    writing.write_tree(tmp_path, "weak", cache_clear=False)
    (tmp_path / "a space").touch()
    entry = entry_at(tmp_path)
    assert entry.result.findings == check(tmp_path)[0].findings
    assert {"throughput-without-tts", "bad-file"} <= set(writing.errors(entry.result))
    assert entry.whole_check == ("package" in entry.result.checkers) == bool(most)


def test_logs_that_name_no_metric_and_launches_without_logs_still_get_a_page(tmp_path, show):
    page = show(writing.write_runs(tmp_path / "bare"))
    assert "--metric tts" in text(page, "#score") and page.locator(".plot path").count() == 10
    assert entry_at(tmp_path / "bare", "tts").minutes == 12
    page = show(REPOSITORY / "tests" / "launch" / "samples" / "sweep-1")
    assert "no score" in text(page, "#score") and "killed by SIGKILL" in text(page, "#runs")
    assert str(REPOSITORY) not in page.content()


_ODD = st.sampled_from([None, "x", -1, 0, 1e308, -1e308, 1e-308, float("nan"), [], {}, True, 10**400])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(["drop", "value", "time", "epoch"]), _ODD), max_size=25)
)
def test_a_damaged_log_still_gets_a_page(tmp_path_factory, damages):
    folder = writing.write_launch(tmp_path_factory.mktemp("damaged"), "throughput", 2, epochs=2)
    lines = [json.loads(line.partition(" ")[2]) for line in (folder / "result_0.txt").read_text().splitlines()]
    for index, kind, value in damages:
        line = lines[index % len(lines)]
        line.update({"drop": {"key": "x"}, "value": {"value": value}, "time": {"time_ms": index}}.get(kind, {}))
        line["metadata"].update({"epoch_num": value} if kind == "epoch" else {})
    (folder / "result_0.txt").write_text("".join(f":::MLLOG {json.dumps(line)}\n" for line in lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "MOST_FOR_WHOLE_CHECK", 1)
        results.write([folder, folder / "result_0.txt"], folder / "report.html")
    page = (folder / "report.html").read_text()
    assert "Quality against epochs" in page and "nan%" not in page and "inf%" not in page


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_its_values_and_has_a_few_ticks(values, whole):
    axes = [charts.linear("", values, whole)] + [charts.logarithmic("", values) for _ in [0] if min(values) > 0]
    for axis in axes:
        assert 1 <= len(axis.ticks) <= 7
        assert all(axis.low <= value <= axis.high for value in values if 1e-100 < abs(value) < 1e100)


def test_bad_input_is_refused_by_name_and_nothing_is_lost(tmp_path, capfd):
    log, out = writing.write_log(tmp_path / "result_0.txt"), tmp_path / "report.html"
    for name, content in {"notes.txt": "hello", "old/feed.json": "{}", "new/assessment.json": '{"format": 9}'}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "empty").mkdir()
    before = writing.snapshot(tmp_path)
    for path, destination, message in (
        (tmp_path / "absent", out, "absent: no such file"),
        (tmp_path / "empty", out, "empty holds nothing to report"),
        (tmp_path / "notes.txt", out, "notes.txt: the file holds no MLLOG record"),
        (tmp_path / "old", out, "feed.json is damaged: it lacks 'trials'"),
        (tmp_path / "new", out, "upgrade mlhpc"),
        (tmp_path / "Emty", out, f"did you mean {tmp_path / 'empty'}?"),
        ("out=my page.html", out, "takes --out 'my page.html'"),
        (log, tmp_path / "page.pdf", "page.html"),
        (log, log, "would replace"),
        (log, tmp_path, "is a folder"),
        (log, log / "report.html", "cannot go to"),
    ):
        assert main(["report", str(log), str(path), "--out", str(destination)]) == 2
        assert message in capfd.readouterr().err
    assert writing.snapshot(tmp_path) == before


def test_the_command_answers_in_json_and_imports_no_torch(tmp_path):
    program = "import sys, mlhpc.cli.main as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    words = ["report", FORMATS / "run-1", FORMATS / "feed-1", FORMATS / "assessment-1", "--out=new/page.html", "--json"]
    done = subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True, check=True)
    answer = json.loads(done.stdout)
    assert (tmp_path / answer["out"]).is_file() and len(answer["studies"]) == 2
    assert [(one["name"], one["unofficial"]) for one in answer["results"]] == [("run-1", True)]
