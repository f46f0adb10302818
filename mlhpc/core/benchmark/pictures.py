"""Drawing predictions with matplotlib, which is imported late and needs no display."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.utils.files import replacing

MOST_PICTURES = 32  # of single samples, from one command
_MOST_POINTS = 50_000


@contextlib.contextmanager
def drawing(path: Path, columns: int, panel_inches: tuple[float, float], title: str = "") -> Iterator[Any]:
    """Give a row of matplotlib's axes, and afterwards save their figure as a PNG file."""
    from matplotlib.figure import Figure

    figure = Figure((columns * panel_inches[0], panel_inches[1]), dpi=130, layout="constrained")
    if title:
        figure.suptitle(title, parse_math=False, usetex=False)  # it may hold a user's file name
    yield figure.subplots(1, columns, squeeze=False)[0]
    with replacing(path) as aside:
        figure.savefig(aside, format="png", bbox_inches="tight")  # square panels can push their labels off the page


def parity_plot(axes: Any, true: np.ndarray, predicted: np.ndarray, name: str, unit: str = "") -> None:
    """Plot predicted against true values, with the line on which they would be equal."""
    shown = np.random.RandomState(0).permutation(len(true))[:_MOST_POINTS]
    is_crowded = len(shown) > 300
    axes.scatter(true[shown], predicted[shown], s=6 if is_crowded else 22, alpha=0.4 if is_crowded else 0.9, lw=0)
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    limits, in_unit = (min(ends), max(ends)), f" ({unit})" if unit else ""
    axes.plot(limits, limits, color="0.4", linewidth=0.8, zorder=0)
    axes.set(xlim=limits, ylim=limits, aspect="equal", xlabel=f"true{in_unit}", ylabel=f"predicted{in_unit}")
    axes.locator_params(nbins=5)  # more labels run into each other when the values are small
    axes.set_title(f"{name}\nmean absolute error {np.abs(predicted - true).mean():.3g} {unit}".rstrip(), fontsize=10)
