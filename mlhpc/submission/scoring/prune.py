"""Which logs of a throughput result to score, which to prune, and which to set apart as failed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mlhpc.errors import InputError
from mlhpc.rules import epoch_unit
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.reading.folders import FAILED, PRUNED, Folder
from mlhpc.submission.reading.run import Run
from mlhpc.submission.scoring import arithmetic, score
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.subset import PrunableRun, best_subset


class Option(NamedTuple):
    """One way to score the folder."""

    choice: str
    models: int
    ttta_minutes: float
    models_per_minute: float
    mean_epochs: float
    rcp: str | None


class Move(NamedTuple):
    source: str  # both within the results folder
    target: str
    reason: str


@dataclass
class PruningPlan:
    result: Result  # as the folder stands
    keep: list[str]
    moves: list[Move]
    options: list[Option]  # the chosen one is last
    min_epochs: float | None

    def document(self) -> dict[str, object]:
        return {
            "unofficial_because": self.result.unofficial_because,
            "keep": self.keep,
            "best": self.options[-1]._asdict(),
            "options": [option._asdict() for option in self.options],
            "min_epochs": self.min_epochs,
            "moves": [move._asdict() for move in self.moves],
        }


def _option(choice: str, result: Result, runs: Sequence[Run]) -> Option:
    minutes = arithmetic.covering_minutes([run.span for run in runs])
    epochs = [run.epochs or 0 for run in runs]
    verdict = score.convergence_of(result, runs)
    rcp = verdict.verdict if verdict else None
    return Option(choice, len(runs), minutes, len(runs) / minutes, arithmetic.olympic_mean(epochs), rcp)


def _candidates(result: Result, valid: Sequence[Run]) -> tuple[list[Run], dict[str, str]]:
    """Return the runs that may be scored together, and why each of the others must be pruned."""

    def kind(run: Run) -> tuple[int | None, int | None]:
        return run.units, run.batch if result.division == "closed" else None

    usual = score.commonest(map(kind, result.counted or valid))
    seen: dict[int | bytes, Run] = {}
    eligible, reasons = [], {}
    for run in sorted(valid, key=lambda run: run.span[1]):
        if kind(run) != usual:
            reasons[run.name] = "its batch or its size is not that of the others"
        elif (other := seen.setdefault(run.fingerprint if run.seed is None else run.seed, run)) is not run:
            reasons[run.name] = f"{'a copy' if run.seed is None else 'the seed'} of {other.name}"
        else:
            eligible.append(run)
    return eligible, reasons


def _least_epochs(result: Result, runs: Sequence[Run]) -> float | None:
    verdict = score.convergence_of(result, runs)
    if verdict is not None and verdict.min_epochs is None:
        raise InputError(f"{result.folder.path}: {verdict.reason}; add --rcp-bypass to prune without the test")
    return verdict.min_epochs if verdict else None


def _moves(path: Path, wanted: Sequence[tuple[Run, str, str]]) -> list[Move]:
    """Plan the move of each run to its subfolder, under its own name or the next free one."""
    moves, taken = [], set()
    for run, home, reason in wanted:
        source = PurePosixPath(run.name)
        if source.parent == PurePosixPath(home):
            continue
        stem = source.stem if home != "." or source.match(folders.LOG_PATTERN) else f"result_{source.stem}"
        suffix = ".txt" if home == "." else source.suffix
        target, clashes = PurePosixPath(home, stem + suffix), 0
        while target in taken or (path / target).exists() or (path / target).is_symlink():
            clashes += 1
            target = PurePosixPath(home, f"{stem}_{clashes}{suffix}")
        taken.add(target)
        moves.append(Move(run.name, str(target), reason))
    return moves


def only_folder(path: Path, rule_set: str | None) -> Folder:
    found = [folder for folder in discover.find(path, "throughput", rule_set) if folder.metric == "throughput"]
    if len(found) != 1:
        raise InputError(f"{path} holds {len(found)} throughput results; give the folder of one")
    return found[0]


def plan(path: Path, rule_set: str | None = None, at_least: int = 0, rcp_bypass: bool = False) -> PruningPlan:
    """Choose among all valid runs, those pruned before included. Changes nothing."""
    result = score.score_folder(only_folder(path, rule_set))
    if mixture := list(score.strangers(result, result.runs)):
        raise InputError(f"{mixture[0].place}: {mixture[0].message}. {mixture[0].remedy}")
    path, everyone, rules = result.folder.path, result.runs + result.pruned, result.rules
    if rules is None:
        raise InputError(f"{path}: no log of a known benchmark is here; give a folder of logs named result_<i>.txt")
    failed = {run.name: causes[0].message for run in everyone if (causes := score.why_not_prunable(result, run))}
    eligible, withdrawn = _candidates(result, [run for run in everyone if run.name not in failed])
    needed = max(rules.runs, at_least)
    if len(eligible) < needed:
        raise InputError(
            f"{path}: too few runs: {len(eligible)} are valid with distinct seeds, and {needed} are needed;"
            " nothing can be pruned until there are more"
        )

    limit = None if rcp_bypass else _least_epochs(result, eligible)
    candidates = [PrunableRun(*run.span, run.epochs or 0) for run in eligible]
    chosen = best_subset(candidates, needed, limit or 0)
    if chosen is None:
        raise InputError(
            f"{path}: no {needed} of the runs pass the convergence test, which wants {limit:.6g} "
            f"{epoch_unit(result.benchmark)} on average; add --rcp-bypass to prune without it"
        )
    subsets = {"as it stands": result.counted, "every valid run, one per seed": eligible}
    if limit and (fastest := best_subset(candidates, needed)) not in (None, chosen):
        subsets["best without the convergence test"] = [eligible[index] for index in fastest or []]
    subsets["best"] = kept = [eligible[index] for index in chosen]

    keep = {run.name for run in kept}
    first, last = min(run.span[0] for run in kept), max(run.span[1] for run in kept)
    for run in eligible:
        if run.span[1] > last or run.span[0] < first:
            withdrawn[run.name] = "a straggler" if run.span[1] > last else "it started early"
        elif run.name not in keep:
            withdrawn[run.name] = "it converged too quickly for the convergence test"
    homes = ((".", dict.fromkeys(keep, "it is worth scoring")), (PRUNED, withdrawn), (FAILED, failed))
    wanted = [(run, home, reasons[run.name]) for home, reasons in homes for run in everyone if run.name in reasons]
    # A run's own folder stays whole, so there is nothing to move for one that is kept.
    moves = _moves(path, [entry for entry in wanted if entry[1] != "." or entry[0].name not in result.folder.logs])
    options = [_option(choice, result, runs) for choice, runs in subsets.items() if runs]
    return PruningPlan(result, folders.in_order(keep), moves, options, limit)
