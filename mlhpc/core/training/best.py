"""`best.pt`: the weights with the best validation so far."""

from typing import Any

from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.training import checkpoint
from mlhpc.core.training.setup import Setup
from mlhpc.formats import checkpoint_header
from mlhpc.formats.run_folder import RunFolder


class BestWeights:
    """Keeps the best weights in rank 0's memory, and writes them only with a checkpoint or when the run ends."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        """Start from any earlier best weights. Collective: all ranks must call it."""
        self._setup, self._path = setup, folder.best
        self._unsaved: dict[str, Any] | None = None
        self._metric: float | None = None
        if setup.settings.checkpoint.best and setup.settings.resume:
            self._metric = setup.world.from_root(lambda: (checkpoint_header.read(self._path) or {}).get("eval_metric"))

    def consider(self, train_step: TrainStep, line: dict[str, Any]) -> None:
        """Keep the weights that were just validated, if they are the best. Collective: all ranks must call it."""
        setup, metric = self._setup, line["eval_metric"]
        if not setup.settings.checkpoint.best:
            return
        better = max if setup.target.higher_is_better else min
        if self._metric is not None and better(self._metric, metric) == self._metric:
            return
        self._metric, weights = metric, train_step.weights()["model"]
        if setup.world.is_root:
            copies = {name: value.to("cpu", copy=True) for name, value in weights.items()}
            self._unsaved = {"model": copies, "epoch": line["epoch"], "eval_metric": metric}

    def write(self) -> None:
        """Write the weights if they are new. This needs no other rank, so it also serves a run that has failed."""
        if self._unsaved is not None:
            checkpoint.save(self._path, self._setup.description.name, self._unsaved | self._setup.checkpoint_header)
            self._unsaved = None
