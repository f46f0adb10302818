"""DeepCAM, CosmoFlow, OpenCatalyst and OpenFold training benchmarks on one distributed core.

The names in `__all__` are the Python API. Each is imported on first use, since only some of them need torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlhpc.api import dataset, evaluate, load, score, train
    from mlhpc.core.benchmark.base import Benchmark, Loss, Totals
    from mlhpc.core.benchmark.plugins import define, derive
    from mlhpc.core.config.registry import Description, find
    from mlhpc.core.config.schema import setting
    from mlhpc.errors import InputError, MlhpcError, RunError

__version__ = "0.1.0"
__all__ = [
    "Benchmark",
    "Description",
    "InputError",
    "Loss",
    "MlhpcError",
    "RunError",
    "Totals",
    "dataset",
    "define",
    "derive",
    "evaluate",
    "find",
    "load",
    "score",
    "setting",
    "train",
]
_HOMES = {
    "api": ("dataset", "evaluate", "load", "score", "train"),
    "core.benchmark.base": ("Benchmark", "Loss", "Totals"),
    "core.benchmark.plugins": ("define", "derive"),
    "core.config.registry": ("Description", "find"),
    "core.config.schema": ("setting",),
    "errors": ("InputError", "MlhpcError", "RunError"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"mlhpc.{home}"), name)
    raise AttributeError(f"module 'mlhpc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
