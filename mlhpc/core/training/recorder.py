"""Writing a run's log, settings and result. Every rank has a recorder, and that of rank 0 writes."""

import sys
from collections.abc import Callable
from typing import Any, TextIO

from mlhpc.core.config import loader
from mlhpc.core.metrics import meters
from mlhpc.core.step import recipe
from mlhpc.core.training import eligibility, provenance, resume
from mlhpc.core.training.position import Position
from mlhpc.core.training.setup import Setup
from mlhpc.errors import MlhpcError
from mlhpc.formats import mllog
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.formats.usage import Usage
from mlhpc.utils import files

Announce = Callable[[RunResult], None]


class Recorder:
    def __init__(self, setup: Setup, folder: RunFolder, position: Position, announce: Announce) -> None:
        """Open the run's files. Collective: all ranks must call it."""
        self._setup, self._folder, self._position, self._announce = setup, folder, position, announce
        self.deviations = eligibility.data_deviations(setup.description, setup.data)
        self.deviations += eligibility.settings_deviations(setup.description, setup.settings, setup.checksum)
        self.result: RunResult | None = None
        self._versions = provenance.versions() if setup.world.is_root else {}
        self._stream: TextIO | None = None
        self._usage = Usage()
        self._earlier_usage: list[Usage] = []
        setup.world.from_root(self._open_files)
        self.log = mllog.RunLog(self._stream)

    def _open_files(self) -> None:
        settings, folder = self._setup.settings, self._folder
        self._earlier_usage = resume.earlier_usage(folder, self._position)
        self._stream = folder.open_log(settings.resume)
        files.write_text(folder.config, loader.dump(self._setup.description.name, settings))
        folder.write_metrics(self._position.history)

    def log_header(self, began_ms: int) -> None:
        """Log `init_start`, and the records that describe the run."""
        setup, position = self._setup, self._position
        settings, world, batching = setup.settings, setup.world, setup.benchmark.batching
        assert setup.data.train is not None
        if settings.resume:
            self.log.event(mllog.RESUMED_RECORD, {"epoch": position.epochs, "step": position.steps})
        self.log.start("init_start", time_ms=began_ms)
        header: dict[str, Any] = {
            "submission_benchmark": setup.description.name,
            **{f"submission_{key}": value for key, value in vars(settings.submission).items()},
            "seed": settings.seed,
            "number_of_ranks": world.size,
            "number_of_nodes": world.node_count,
            "accelerators_per_node": world.ranks_per_node if world.hardware.on_gpu else 0,
            "train_samples": setup.data.train.count,
            "eval_samples": setup.data.validation.count,
            "init_checkpoint_sha256sum": setup.checksum,
            mllog.EFFECTIVE_BATCH_RECORD: batching.effective,
            "global_batch_size": batching.effective,
            "gradient_accumulation_steps": batching.accumulation,
            **recipe.hyperparameters(setup.benchmark),
        }
        self.log.events({key: value for key, value in header.items() if value is not None})

    def log_usage(self, own: meters.Reading) -> None:
        """Log the energy and memory of all attempts so far, and keep them for the result. Collective."""
        world = self._setup.world
        self._usage = Usage.of_all([*self._earlier_usage, meters.reduce_usage(own, world.group, world.node_count)])
        self.log.usage(self._usage)

    def write_result(
        self, stop_reason: StopReason, error: MlhpcError | None = None, signal: int | None = None
    ) -> RunResult:
        setup, position = self._setup, self._position
        last_epoch = position.history[-1] if position.history else {}
        self.result = RunResult(
            stop_reason=stop_reason,
            reason=str(error or stop_reason.text),
            signal=signal,
            benchmark=setup.description.name,
            deviations=self.deviations,
            eval_metric=last_epoch.get("eval_metric"),
            eval_loss=last_epoch.get("eval_loss"),
            target=setup.target.value,
            epochs=last_epoch.get("epoch", 0),
            steps=position.steps,
            seconds=position.seconds,
            usage=self._usage,
            seed=setup.settings.seed,
            ranks=setup.world.size,
            effective_batch_size=setup.benchmark.batching.effective,
            rules=setup.settings.rules,
            resumed=setup.settings.resume,
            out=str(self._folder.path),
            command=sys.argv,
            versions=self._versions,
            hardware=provenance.hardware(setup.world),
        )
        if self._stream is not None:
            self._folder.write_result(self.result)
            self._announce(self.result)
            self._stream.close()
        return self.result
