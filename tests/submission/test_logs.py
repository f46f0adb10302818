"""Dirty logs score like clean ones, and broken ones say what is wrong."""

import contextlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging.compliance_checker import mlp_compliance, mlp_parser

from mlhpc.formats import logs
from mlhpc.submission import check, score
from mlhpc.submission.reading.run import read_run
from tests.support.logs import BENCHMARKS, errors, found, log_text, write_log, write_runs


def each_line(change):
    return lambda data: b"".join(map(change, data.splitlines(keepends=True)))


DIRT = {
    "rank prefixes": each_line(lambda line: b"  12: [1,0]<stdout>:" + line),
    "interleaved output": each_line(lambda line: b"NCCL INFO ring {0}\n\n" + line),
    "progress bars": each_line(lambda line: b"10%|#\r50%|###\r" + line),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "not utf-8": each_line(
        lambda line: b"\xff\x85\x00\n\xfe" + line.replace(b'"namespace": ""', b'"namespace": "\x85"')
    ),
    "repeated lines": each_line(lambda line: line * 3),
    "no last newline": bytes.rstrip,
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["status", "epoch_num"]), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("dirt", DIRT)
@pytest.mark.parametrize("metric", ["tts", "throughput"])
def test_dirty_logs_score_like_clean_ones(tmp_path, dirt, metric):
    (clean,) = score(write_runs(tmp_path), metric)
    for path in tmp_path.iterdir():
        path.write_bytes(DIRT[dirt](path.read_bytes()))
    assert clean.passed and score(tmp_path, metric)[0].document() == clean.document()


def shifted(text, from_line, milliseconds):
    lines = text.splitlines()
    for index in range(len(lines))[from_line:]:
        record = json.loads(lines[index].removeprefix(":::MLLOG "))
        lines[index] = ":::MLLOG " + json.dumps({**record, "time_ms": record["time_ms"] + milliseconds})
    return "\n".join(lines)


def woven(first, second):
    return "".join(a + b for a, b in zip(first.splitlines(True), second.splitlines(True), strict=True))


BROKEN = {
    "cut at a line": ("log-truncated", log_text(status=None)),
    "cut within a record": ("record-damaged", log_text()[:-40]),
    "beginning lost": ("log-truncated", "".join(log_text().splitlines(True)[-6:])),
    "text after a record": ("record-damaged", log_text().replace("}}\n", "}} step 3\n", 1)),
    "field missing": ("record-damaged", log_text().replace('"time_ms"', '"time"', 1)),
    "two runs": ("multiple-runs", log_text() + log_text(start=20, seed=2)),
    "the same run twice": ("multiple-runs", log_text() * 2),
    "a crash, then a run": ("multiple-runs", log_text(status=None) + log_text(start=20)),
    "two runs at once": ("multiple-runs", woven(log_text("oc20"), log_text("oc20", seed=2, minutes=12))),
    "stop before start": ("clock-backwards", shifted(log_text(), -1, -11 * 60_000)),
    "clock set back": ("clock-backwards", shifted(log_text(), -4, -5 * 60_000)),
    "resumed": ("resumed", log_text(mlhpc_resumed={"epoch": 1})),
    "aborted on target": ("not-converged", log_text(status="aborted")),
    "success off target": ("not-converged", log_text(quality=0.8)),
    "quality not a number": ("not-converged", log_text(quality=float("nan"))),
    "forbidden setting": ("noncompliant", log_text(opt_eps=1e-3)),
    "unknown benchmark": ("unknown-benchmark", log_text(submission_benchmark="resnet")),
    "empty": ("no-records", ""),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_log_has_no_time_and_a_finding_that_says_why(tmp_path, kind):
    code, text = BROKEN[kind]
    (tmp_path / "log.txt").write_text(text)
    (result,) = score(tmp_path / "log.txt")
    assert code in errors(result) and result.runs[0].minutes is None and not result.passed
    assert found(result, code)[0].file == tmp_path / "log.txt"


def test_a_small_step_back_of_the_clock_warns(tmp_path):
    (tmp_path / "log.txt").write_text(shifted(log_text(), -4, -20_000))
    (result,) = score(tmp_path / "log.txt")
    assert result.passed and "by 20 s" in found(result, "clock-backwards")[0].message


def test_ranks_with_seeds_of_their_own_are_one_run(tmp_path):
    (tmp_path / "log.txt").write_text(woven(log_text("oc20"), log_text("oc20", seed=2, start=0.001)))
    assert score(tmp_path / "log.txt")[0].runs[0].minutes == 10


def test_a_finding_has_the_files_own_line_number(tmp_path):
    text = "noise\n\n" + log_text(opt_eps=0.5)
    (tmp_path / "log.txt").write_text(text)
    (finding,) = found(score(tmp_path / "log.txt")[0], "noncompliant")
    assert "opt_eps" in text.splitlines()[finding.line - 1] and "opt_eps = 0.5" in finding.message


def test_two_records_on_one_line_are_reported(tmp_path):
    (tmp_path / "log.txt").write_text(log_text().replace("}}\n", "}}", 1))
    assert found(score(tmp_path / "log.txt")[0], "records-merged")[0].line == 1


def test_a_pipe_a_folder_and_a_dangling_link_are_not_opened(tmp_path):
    write_runs(tmp_path)
    os.mkfifo(tmp_path / "result_5.txt")
    (tmp_path / "result_6.txt").mkdir()
    (tmp_path / "result_7.txt").symlink_to("nowhere")
    assert len(found(check(tmp_path, "throughput")[0], "unreadable")) == 3


@pytest.mark.parametrize("key", ["submission_division", "scheduler_type", "submission_benchmark", "opt_lr"])
def test_text_from_a_log_is_neither_evaluated_nor_followed_to_a_rule_file(tmp_path, key):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for name in ("rule_common.yaml", "rule.yaml"):
        (tmp_path / name).write_text(f'- BEGIN:\n    CODE: "{code}"\n')
    for value in (code, "../" * 20 + str(tmp_path / "rule")):
        assert not check(write_runs(tmp_path / "logs", **{key: value}), "tts")[0].passed
    assert not (tmp_path / "ran").exists()


@given(st.lists(st.binary(max_size=8) | st.sampled_from([b"\n", b"\r", *log_text().encode().splitlines()[:3]])))
def test_our_reader_sees_the_records_that_the_official_parser_sees(tmp_path_factory, parts):
    path = tmp_path_factory.getbasetemp() / "parsed.txt"
    path.write_bytes(b"".join(parts))
    theirs, failures = mlp_parser.parse_file(str(path), "3.0.0")
    ours, faults = logs.read(path)
    assert [(r.time_ms, r.key, r.value) for r in ours] == [(r.timestamp, r.key, r.value["value"]) for r in theirs]
    assert sum(fault.code == "record-damaged" for fault in faults) == len(failures)


@st.composite
def altered_logs(draw):
    benchmark, division = draw(st.sampled_from(list(BENCHMARKS))), draw(st.sampled_from(["closed", "open"]))
    lines = log_text(benchmark, epochs=1, submission_division=division).splitlines()
    for _ in range(draw(st.integers(0, 2))):
        line = lines.pop(index := draw(st.integers(0, len(lines) - 1)))
        record = json.loads(line.removeprefix(":::MLLOG "))
        changed = {**record, draw(st.sampled_from(["value", "value", "metadata"])): draw(JSON)}
        lines[index:index] = draw(st.sampled_from([[], [line, line], [":::MLLOG " + json.dumps(changed)]]))
    return "\n".join(lines)


@given(altered_logs(), st.sampled_from(["1.0.0", "2.0.0", "3.0.0"]))
def test_our_compliance_verdict_is_that_of_the_untouched_official_checker(tmp_path_factory, text, rule_set):
    path, theirs = tmp_path_factory.getbasetemp() / "altered.txt", False
    path.write_text(text)
    mlp_compliance.enqueued_configs.clear()
    with contextlib.suppress(Exception):  # it stops at some values, which is no pass
        checker = mlp_compliance.make_checker("hpc", rule_set, True, False)
        theirs = checker.check_file(str(path), f"hpc_{rule_set}/common.yaml")
    mlp_compliance.enqueued_configs.clear()
    assert read_run(path, path.name, rule_set).compliant == theirs


@given(altered_logs(), st.sampled_from(["tts", "throughput"]))
def test_any_altered_log_among_good_ones_gives_a_json_answer(tmp_path_factory, text, metric):
    folder = Path(tmp_path_factory.getbasetemp(), "mixed")
    write_runs(folder, 4, benchmark="oc20", epochs=1)
    write_log(folder / "result_4.txt").write_text(text)
    (result,) = score(folder, metric)
    assert json.loads(json.dumps(result.document(), allow_nan=False))["scored_logs"] == 5
    assert result.has_score or errors(result)


def test_a_resumed_run_is_judged_by_its_last_attempt_and_still_has_no_time(tmp_path):
    first = log_text(epochs=2, quality=0.5, status="aborted")
    (tmp_path / "log.txt").write_text(first + log_text(start=60, epochs=7, quality=0.83, mlhpc_resumed={"epoch": 2}))
    (run,) = score(tmp_path / "log.txt")[0].runs
    assert (run.quality, run.epochs, run.minutes, run.valid) == (0.83, 7, None, False)
    assert [fault.code for fault in run.faults] == ["resumed"]
