"""Training, evaluating, predicting and scoring from a script or a notebook. The package exports these."""

import contextlib
import gc
import itertools
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlhpc.cluster import rank_env
from mlhpc.core.config import loader, merging, registry
from mlhpc.core.config.registry import Description
from mlhpc.errors import InputError
from mlhpc.formats.reasons import StopReason
from mlhpc.utils.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from mlhpc.core.benchmark.predictor import Predictor
    from mlhpc.core.inference.dataset import SplitDataset

_PathLike = str | os.PathLike[str]
_ATTEMPT = "TORCHELASTIC_RESTART_COUNT"
_runs = itertools.count()


def _path(given: Any, argument: str) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise InputError(f"{argument} must be a path, not {given!r}")
    return Path(os.path.expanduser(given))


def _description(benchmark: Any) -> Description:
    if not isinstance(benchmark, str | Description):
        raise InputError(f"benchmark must be a name, or come from mlhpc.define or mlhpc.derive, not {benchmark!r}")
    return registry.find(benchmark) if isinstance(benchmark, str) else benchmark


def _files(config: Any) -> list[Path]:
    files = config if isinstance(config, list | tuple | None) else [config]
    return [_path(file, "config") for file in files or ()]


def _values(settings: Any, more: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dictionary, such as {{'max_epochs': 2}}, not {settings!r}")
    return [merging.from_program(settings or {}), merging.from_program(more)]


@contextlib.contextmanager
def _own_rendezvous() -> Iterator[None]:
    """Give each run of a script its own keys in torchrun's store, which outlives the run."""
    if rank_env.discover().launcher != "torchrun":
        yield
        return
    attempt = os.environ.get(_ATTEMPT, "0")
    os.environ[_ATTEMPT] = f"{attempt}.{next(_runs)}"
    try:
        yield
    finally:
        os.environ[_ATTEMPT] = attempt


@contextlib.contextmanager
def _restoring_process_state() -> Iterator[None]:
    """Give a run torch's defaults, and afterwards restore the caller's threads, generator and signal handlers."""
    import torch

    if rank_env.discover().size > 1 and torch.distributed.is_initialized():
        raise InputError("mlhpc joins the ranks itself; call torch.distributed.destroy_process_group() first")
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    threads, kind = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(kind)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        gc.collect()  # cycles hold the model and its optimiser, and the next run needs their memory


def train(
    benchmark: str | Description,
    settings: Mapping[str, Any] | None = None,
    *,
    config: _PathLike | Sequence[_PathLike] | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Make one run in this process, as `mlhpc train` does, and return the content of its `result.json`.

    The file or files `config`, then `settings`, then the keyword arguments apply over the preset. `settings` is a
    dictionary or a `DictConfig`. Keys are those of the command line, dotted or nested. Under a launcher, every rank
    calls this alike.

    Raises `InputError` for bad input and `RunError` for a failure. A stop signal, such as Ctrl-C, saves a checkpoint
    and then raises `KeyboardInterrupt`, so that a loop over runs ends too.
    """
    description = _description(benchmark)
    chosen = loader.load(description, _files(config), values=_values(settings, more))

    from mlhpc.core.training import run as training

    with _restoring_process_state(), _own_rendezvous():
        result = training.train(description, chosen)
    if result.stop_reason is StopReason.SIGNAL:
        raise KeyboardInterrupt(f"the run was stopped; continue it with out={result.out!r}, resume=True")
    return result.document()


def evaluate(
    benchmark: str | Description,
    settings: Mapping[str, Any] | None = None,
    *,
    config: _PathLike | Sequence[_PathLike] | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Measure `weights=` on the validation data, and return what `mlhpc evaluate --json` prints.

    The arguments are those of `train`. Under a launcher, every rank calls this alike and gets the same figures.
    """
    description = _description(benchmark)
    chosen = loader.load_for_evaluation(description, _files(config), values=_values(settings, more))

    from mlhpc.core.training import evaluate as evaluation

    with _restoring_process_state(), _own_rendezvous():
        return evaluation.evaluate(description, chosen)


def load(
    weights: _PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    benchmark: str | Description | None = None,
    config: _PathLike | Sequence[_PathLike] | None = None,
    **more: Any,
) -> "Predictor[Any]":
    """Return the trained model of a run's folder, or of a checkpoint of ours or of the reference.

    It has `.predict(sample)` and the torch module `.network`. Settings such as `device` are given as to `train`.
    `benchmark` is needed only for one that is not installed, or for a plug-in's file that mlhpc did not write.
    """
    from mlhpc.core.inference import loading

    path = _path(weights, "weights")
    description = loading.identify(path, None if benchmark is None else _description(benchmark))
    chosen = loader.load_for_prediction(description, path, _files(config), values=_values(settings, more))
    return loading.load(description, chosen)


def dataset(benchmark: str | Description, folder: _PathLike, split: str = "train") -> "SplitDataset":
    """Return the split "train" or "validation" of an official or a packed data set, as a torch `Dataset`."""
    from mlhpc.core.inference.dataset import SplitDataset

    return SplitDataset(_description(benchmark), _path(folder, "folder"), split)


def score(path: str | os.PathLike[str], *, metric: str | None = None, rules: str | None = None) -> list[dict[str, Any]]:
    """Return the `results` of `mlhpc score --json`: an entry for each result under a log, folder or repository.

    `metric`, "tts" or "throughput", is for a folder that does not say which it is. `rules` overrides the rule set.
    """
    from mlhpc import submission
    from mlhpc.launch import status

    try:
        status.recover(_path(path, "path"))
        results = submission.score(_path(path, "path"), metric and str(metric), rules and str(rules))
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}; fix that, or give another path") from None
    return [result.document() for result in results]
