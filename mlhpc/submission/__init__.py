"""Reading logs, scoring, checking, pruning and packaging. Imports no torch."""

from mlhpc.submission.checking import check
from mlhpc.submission.convergence import has_convergence_point
from mlhpc.submission.findings import Finding
from mlhpc.submission.results import Result
from mlhpc.submission.scoring import score

__all__ = ["Finding", "Result", "check", "has_convergence_point", "score"]
