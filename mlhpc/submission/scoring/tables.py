"""Scored results as text, JSON and CSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.rules import epoch_unit
from mlhpc.submission.reading.folders import SINGLE
from mlhpc.submission.reading.run import NOT_CONVERGED, Run
from mlhpc.submission.scoring.result import UNVERIFIED, Result, Throughput, TimeToSolution
from mlhpc.utils import files
from mlhpc.utils.text import printable, table

_CSV_COLUMNS = (
    *("folder", "ruleset", "benchmark", "division", "metric", "passed", "unofficial", "global_batch_size"),
    *("scored_logs", "tts_raw_minutes", "scaling_json", "tts_minutes", "tts_rcp_normalised_minutes", "scale"),
    *("T", "S", "S_source", "M_scored", "ttta_minutes", "models_per_minute", "pruned_logs", "proven_scale"),
    *("rcp_verdict", "rcp_mean_epochs", "rcp_reference_mean", "rcp_min_epochs", "rcp_factor", "errors", "warnings"),
    *("notice", "energy_joules", "energy_sources", "mlperf_power_joules"),
    *("peak_host_memory_bytes", "peak_device_memory_bytes"),
)
_ESTIMATE, _POWER = "estimated kJ", "MLPerf Power kJ"
_OPTIONAL = (_ESTIMATE, _POWER, "pace")  # columns that are left out where they would be empty
_MOST_RUNS = 50


def _run_row(run: Run, unit: str) -> dict[str, Any]:
    epochs = run.epochs_run if run.epochs is None else run.epochs
    return {"minutes": run.clock_minutes, unit: epochs, "quality": run.quality, "pace": run.pace, "seed": run.seed}


def _table(title: str, rows: Sequence[dict[str, Any]]) -> str:
    names = dict.fromkeys(name for row in rows for name in row)  # one benchmark counts epochs, and another samples
    header = [name for name in names if name not in _OPTIONAL or any(row.get(name) for row in rows)]
    return f"{title}\n{table(header, ([row.get(name) for name in header] for row in rows))}"


def _runs_text(result: Result) -> str:
    """List each run of a result that has no score, and otherwise those that did not converge."""
    runs = [run for run in result.runs if not result.has_score or run.state == NOT_CONVERGED]
    if not runs or result.folder.is_one_log:
        return ""
    unit = epoch_unit(result.benchmark)
    rows = [{"log": run.name, **_run_row(run, unit), "state": run.state} for run in runs[:_MOST_RUNS]]
    more = f"\n... and {len(runs) - _MOST_RUNS:,} more; --json lists them all" if len(runs) > _MOST_RUNS else ""
    return _table(printable(f"Runs in {result.folder.path}"), rows) + more


def _row(result: Result, estimates: bool) -> dict[str, Any]:
    figures = result.figures
    row: dict[str, Any] = {"benchmark": result.benchmark, "division": result.division}
    if result.folder.is_one_log:
        row |= _run_row(result.runs[0], epoch_unit(result.benchmark))
    elif isinstance(figures, Throughput):
        row |= {"T": figures.T, "S": figures.S, "models": figures.M_scored, "TTTa min": figures.ttta_minutes}
        row |= {"models/min": figures.models_per_minute, "proven scale": figures.proven_scale}
    elif isinstance(figures, TimeToSolution):
        row |= {"scale": figures.scale, "runs": len(result.runs), "raw min": figures.tts_raw_minutes}
        row |= {"packaged min": figures.tts_minutes, "normalised min": figures.tts_rcp_normalised_minutes}
    energies = {_ESTIMATE: result.usage.energy_joules if estimates else None, _POWER: result.mlperf_power_joules}
    row |= {column: joules and joules / 1000 for column, joules in energies.items()}
    if not result.folder.is_one_log:
        row["RCP"] = result.rcp and result.rcp.verdict
    state = "ok" if result.passed else "errors" if result.has_score else "no score"
    if result.folder.is_one_log and not result.has_score:
        state = result.runs[0].state
    return {
        **row,
        "state": state + (", unofficial" if result.unofficial_because else ""),
        "folder": result.folder.label,
    }


def scores_text(results: Sequence[Result], estimates: bool = False) -> str:
    """Lay out a table per metric. MLCommons' rules forbid showing an estimate of energy with a submitted result."""
    titles = {"tts": "Time to solution", "throughput": "Throughput", SINGLE: "Single runs", None: "Not scored"}
    blocks = [text for text in map(_runs_text, results) if text]
    for metric, title in titles.items():
        if rows := [_row(result, estimates) for result in results if result.folder.metric == metric]:
            blocks.append(_table(title, rows))
    sources = dict.fromkeys(" + ".join(r.usage.energy_sources) for r in results if r.usage.energy_joules)
    if estimates and sources:
        covered = printable("; ".join(sources))
        blocks.append(f"{_ESTIMATE}: energy to solution, a software estimate ({covered}). It is not MLPerf Power.")
    return "\n\n".join([*blocks, UNVERIFIED])


def document(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "format": versions.ANSWER.version,
        "passed": all(result.passed for result in results),
        "notice": UNVERIFIED,
        "results": [result.document() for result in results],
    }


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet takes these for the start of a formula, also after a separator that it prefers to the comma.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part
        for part in printable(value).split(";")
    )


def csv_text(results: Sequence[Result]) -> str:
    sheet = io.StringIO()
    writer = csv.writer(sheet, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for result in results:
        fields = {**result.document(), "notice": UNVERIFIED}
        fields |= {f"rcp_{name}": value for name, value in (fields["rcp"] or {}).items()}
        if result.folder.is_one_log:
            fields["tts_raw_minutes"] = result.runs[0].minutes
        writer.writerow(_csv_cell(fields.get(column)) for column in _CSV_COLUMNS)
    return sheet.getvalue()


def write_csv(path: Path, results: Sequence[Result]) -> None:
    if path.is_dir():
        raise InputError(f"--csv needs a file, and {path} is a folder; name one, such as {path / 'scores.csv'}")
    if path.exists() and path.suffix.lower() != ".csv":
        raise InputError(f"--csv would replace {path}, which is not a .csv file; name another")
    try:
        files.write_text(path, csv_text(results))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; give --csv another file") from None
