"""A run's curves for TensorBoard. They are drawn over updates, which mean the same on any number of ranks."""

import importlib.util
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError

_POINT_SECONDS = 1.0  # between the points within an epoch


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("tensorboard=true needs TensorBoard; run `pip install tensorboard`, or leave it out")


class CurveWriter:
    def __init__(self, folder: Path, history: Sequence[Mapping[str, Any]], updates: int) -> None:
        """Continue the curves after `updates`. TensorBoard hides what a killed attempt wrote beyond that."""
        from torch.utils.tensorboard import SummaryWriter

        is_new = not folder.exists()
        self._writer = SummaryWriter(str(folder), purge_step=None if is_new else updates + 1, flush_secs=10)
        self._losses: list[float] = []
        self._next_point = 0.0
        for line in history if is_new else ():
            self.add_epoch(line)

    def add_epoch(self, line: Mapping[str, Any]) -> None:
        """Write a line of `metrics.jsonl` under its own keys."""
        values = {**line, **line.get("further_metrics", {})}
        for key, value in values.items():
            if key not in ("steps", "updates", "further_metrics"):
                self._writer.add_scalar(key, value, line.get("updates", line["steps"]))
        self._writer.flush()

    def add_loss(self, loss: float, update: int, others: Mapping[str, float | None]) -> None:
        """Note an update's loss. At most once a second, write the mean since the last point, with the `others`."""
        self._losses.append(loss)
        if time.monotonic() >= self._next_point:
            self.add_records({"loss": sum(self._losses) / len(self._losses), **others}, update)
            self._losses, self._next_point = [], time.monotonic() + _POINT_SECONDS

    def add_records(self, records: Mapping[str, float | None], update: int) -> None:
        for key, value in records.items():
            if value is not None:
                self._writer.add_scalar(f"step/{key}", value, update)

    def close(self) -> None:
        self._writer.close()
