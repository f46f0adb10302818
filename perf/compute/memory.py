"""Whether OpenCatalyst's memory levels off, although nearly every batch has a new shape.

oneDNN keeps a kernel for each shape. It computes the products only on some processors, so here it is made to on all.
Each figure is the process's peak in MB after so many steps. `unlimited` has oneDNN's own cache sizes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perf import harness

UNLIMITED = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024", "LRU_CACHE_CAPACITY": "1024"}
_BATCH = 2


def peaks(folder: Path, steps: int, epochs: int) -> dict[str, int]:
    """Train for `epochs` of `steps`, and return the peak after each. Call it in a fresh process."""
    from unittest import mock

    import mlhpc
    from mlhpc.core.kernels import products
    from mlhpc.formats.run_folder import RunFolder

    found, write_metrics = {}, RunFolder.write_metrics

    def note(self: RunFolder, lines: Any) -> None:
        if lines:
            found[str(len(lines) * steps)] = harness.peak_bytes() // 10**6
        write_metrics(self, lines)

    settings = {"data.generate": {"train": _BATCH * steps, "validation": 1, "atoms": 8}, "hparams.num_blocks": 1}
    with mock.patch.object(products, "_mkl_is_slow", lambda: True), mock.patch.object(RunFolder, "write_metrics", note):
        mlhpc.train("oc20", settings, out=folder, batch_size=_BATCH, max_epochs=epochs, target=0, seed=1, threads=1)
    return found


def main(words: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--steps", type=int, default=300, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(words)
    with harness.scratch() as folder:
        figures = {
            "default": harness.in_fresh_process(peaks, folder / "default", args.steps, args.epochs),
            "unlimited": harness.in_fresh_process(peaks, folder / "unlimited", args.steps, 1, **UNLIMITED),
        }
    harness.report(figures, args.json)
