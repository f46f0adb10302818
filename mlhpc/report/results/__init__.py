"""One self-contained page on results: ours or anyone's, alone or side by side. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.report import html
from mlhpc.report.results import curves, epochs, experiments, groups, instances, phases, scaling, sources, summary
from mlhpc.report.results.sources import Material
from mlhpc.utils import files

__all__ = ["write"]


def check_destination(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder; name the page, such as {out / 'report.html'}")
    if out.suffix.lower() not in (".html", ".htm"):
        if out.exists():
            raise InputError(f"the report would replace {out}, which is not an .html file; name another")
        raise InputError(f"the report is a web page, which would not open as {out}; name it {out.with_suffix('.html')}")
    files.check_writable(out.absolute().parent, "the report")


def save(material: Material, out: Path) -> None:
    modules = (curves, epochs, experiments, groups, instances, phases, scaling, summary)
    values = vars(material) | {module.__name__.rpartition(".")[2]: module for module in modules}
    page = html.render("results/report.html.j2", ["charts.css", "results/report.css"], ["results/report.js"], **values)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(out, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; name another file") from None


def write(paths: Sequence[Path], out: Path) -> None:
    """Report on everything under `paths`. Raises InputError if one holds nothing, or `out` cannot be written."""
    check_destination(out)
    save(sources.gather(paths), out)
