"""Reading logs, scoring, checking, pruning and packaging. Imports no torch."""

from mlhpc.submission.checking.check import check
from mlhpc.submission.findings import Finding
from mlhpc.submission.scoring.rcp import has_convergence_point
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import score

__all__ = ["Finding", "Result", "check", "has_convergence_point", "score"]
