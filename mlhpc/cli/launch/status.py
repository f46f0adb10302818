"""`mlhpc status`."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from mlhpc.cli.launch import rehearsal
from mlhpc.cli.output import Output
from mlhpc.core.config import overrides
from mlhpc.formats.launch_record import ABORTED
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_progress import RunProgress
from mlhpc.launch import run_status, status
from mlhpc.launch.supervisor.state import DROPPED, LOST
from mlhpc.submission.reading.run import NOT_CONVERGED
from mlhpc.utils.text import counted, duration, number, printable, table, with_spread
from mlhpc.utils.values import Spread

EXAMPLE = "mlhpc status runs/night --watch"
_SHOWN = 40
_SLURM_SECONDS = 30  # between two questions to the controller, which all users share
_ORDER = ("failed", "aborted", "running", "skipped", "queued", "success")
_SWEEP_COLUMNS = {
    "ranks": "ranks",
    "global_batch_size": "batch",
    "runs": "runs",
    "converged": "converged",
    "epochs": "epochs",
    "minutes": "minutes",
    "basis": "from",
    "speed_up": "speed-up",
    "efficiency": "efficiency",
    "state": "state",
}
_EPOCH_COLUMNS = {
    "epoch": "epoch",
    "train_loss": "train loss",
    "eval_loss": "eval loss",
    "eval_metric": "quality",
    "lr": "lr",
    "samples_per_second": "samples/s",
}


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="DIR", type=Path, help="the folder of a run, a launch, a sweep or a rehearsal")
    parser.add_argument("--watch", action="store_true", help="keep refreshing until the end")
    parser.add_argument("--all", action="store_true", help=f"list every run or epoch, and not just {_SHOWN} of them")


def _cells(run: dict[str, Any]) -> list[Any]:
    hosts = run["hosts"]
    where = ",".join(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1} more"
    silent = f"silent for {run['silent_seconds']} s" if (run["silent_seconds"] or 0) > 15 else ""
    figures = [run[key] for key in ("epochs", "eval_metric", "seconds")]
    reason = (
        f"{NOT_CONVERGED}: {run['reason']}" if run["ran_its_course"] and run["status"] == ABORTED else run["reason"]
    )
    return [run["index"], run["phase"] or run["status"], where or None, *figures, reason or silent]


def _score_line(score: dict[str, Any]) -> str:
    if not score["has_score"]:
        return f"no score: {', '.join(score['errors'])}"
    if score["metric"] == "tts":
        figure = f"time to solution {score['tts_raw_minutes']:.4g} min"
    else:
        figure = f"{score['M_scored']} models in {score['ttta_minutes']:.4g} min"
    check = "the check found no errors" if score["passed"] else f"the check found {', '.join(score['errors'])}"
    return f"{figure} ({'unofficial, unverified' if score['unofficial'] else 'unverified'}); {check}"


def _ranking(state: dict[str, Any]) -> str:
    points = state["points"]
    keys = list(points[0]["settings"])
    header = ["place", "point", *(key.removeprefix("hparams.") for key in keys), "converged", "seconds", "epochs"]
    rows = []
    for point in points:
        seconds = Spread(point["mean_seconds"], point["seconds_spread"])
        quality = Spread(point["mean_quality"], point["quality_spread"])
        notes = [f"{point['resumed']} resumed" if point["resumed"] else "", point["reason"]]
        row = [point["place"], point["folder"], *(overrides.shown(point["settings"].get(key)) for key in keys)]
        time_taken = seconds.mean and with_spread(seconds)
        if not point["converged"] and point["not_converged_seconds"] is not None:
            time_taken = f"{number(point['not_converged_seconds'])} ({NOT_CONVERGED})"
        row += [f"{point['converged']}/{point['runs']}", time_taken, point["epochs"]]
        row += [point["place_by_epochs"], quality.mean and with_spread(quality), "; ".join(filter(None, notes))]
        rows.append(row)
    return table([*header, "by epochs", "best quality", "note"], rows)


def _run_text(state: dict[str, Any], everything: bool) -> str:
    result, epochs = state["result"], state["epochs"]
    lines = [f"{state['benchmark'] or 'the run'} in {state['out']}: {state['state']}"]
    if result:
        lines[0] += f"; {result['reason']}"
        if result["stop_reason"] in (StopReason.MAX_EPOCHS.value, StopReason.MAX_STEPS.value):
            lines[0] += f"; {NOT_CONVERGED} after {duration(result['seconds'])}"
    elif state["state"] != "running" and state["silent_seconds"] is not None:
        lines[0] += f"; its last sign of life was {duration(state['silent_seconds'])} ago"
    if state["progress"]:
        lines.append(str(RunProgress(**state["progress"])))
    lines = list(map(printable, lines))
    shown = epochs if everything else epochs[-_SHOWN:]
    if len(shown) < len(epochs):
        lines.append(f"the last {_SHOWN} epochs; `mlhpc status --all` lists the others")
    if shown:
        rows = ([line.get(key) for key in _EPOCH_COLUMNS] for line in shown)
        lines.append(table(list(_EPOCH_COLUMNS.values()), rows))
    return "\n".join(lines)


def as_text(state: dict[str, Any], everything: bool = False, with_score: bool = True) -> str:
    if state["metric"] == run_status.METRIC:
        return _run_text(state, everything)
    if state["metric"] == "rehearsal":
        return rehearsal.as_text(state)
    if "sizes" in state:
        rows = ([row[key] for key in _SWEEP_COLUMNS] for row in state["sizes"])
        title = printable(f"sweep in {state['out']}: {state['state']}")
        return f"{title}\n{table(list(_SWEEP_COLUMNS.values()), rows)}"
    runs = state["instances"]
    counts = Counter(run["phase"] or run["status"] for run in runs)
    jobs = f" (job {', '.join(state['jobs'])})" if state["jobs"] else ""
    lines = [f"{state['benchmark']} {state['metric']} in {state['out']}{jobs}: {state['state']}"]
    if counts:
        lines[0] += "; " + ", ".join(f"{count} {name}" for name, count in counts.items())
    if state.get("trial"):
        lines.append(f"a trial: {'; '.join(state['trial_because'])}")
    if state["state"] == "refused":
        lines.append(f"the job could not begin: {state['refusal']['reason']}")
    if state["state"] in LOST:
        lines.append("the launch was lost with its supervisor; the runs that finished are kept")
    if state["unsupervised"]:
        lines.append(f"the supervisor was lost, with {counted(state['unsupervised'], 'run')} still going")
    if state["doctor"]:
        lines += rehearsal.health_check_lines(state["doctor"])
    lines = list(map(printable, lines))
    if "points" in state:
        lines.append(_ranking(state))
        if state["best_weights"]:
            lines.append(printable(f"the winner's best weights: {state['best_weights']}"))
    if runs and (everything or "points" not in state):
        shown = runs if everything else sorted(runs, key=lambda run: _ORDER.index(run["status"]))[:_SHOWN]
        cells = (_cells(run) for run in sorted(shown, key=lambda run: run["index"]))
        lines.append(table(["run", "state", "nodes", "epochs", "quality", "seconds", "reason"], cells))
        if len(shown) < len(runs):
            lines.append(f"... and {len(runs) - len(shown)} more; `mlhpc status --all` lists them")
    if state.get("score") and with_score:
        lines.append(_score_line(state["score"]))
    return "\n".join(lines)


def run(args: argparse.Namespace, output: Output) -> int:
    shown, clear_screen = "", "\x1b[H\x1b[J" if sys.stderr.isatty() else ""
    next_question = 0.0
    while True:
        if ask_slurm := time.monotonic() >= next_question:
            next_question = time.monotonic() + _SLURM_SECONDS
        state = status.refresh(args.out, ask_slurm)
        text, is_ongoing = as_text(state, args.all), status.is_ongoing(state)
        if state["state"] == DROPPED:
            text += "\nthe job was cancelled, or its script failed before mlhpc started; see its slurm-<id>.out"
        if not (args.watch and is_ongoing):
            output.answer(state, text)
            return 0 if is_ongoing or status.has_result(args.out) else 1
        if text != shown:
            print(f"{clear_screen}{text}\n", file=sys.stderr, flush=True)
            shown = text
        time.sleep(2 + len(state.get("instances", ())) / 200)
