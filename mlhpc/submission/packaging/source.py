"""The code that goes into a package: a folder of the user's, the revision that ran, or this installation."""

import contextlib
import io
import json
import os
import re
import shutil
import tarfile
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path

import mlhpc
from mlhpc.errors import InputError
from mlhpc.utils.programs import output_of

_PACKAGE = Path(mlhpc.__file__).resolve().parent


def _unwanted(name: str) -> bool:
    """Tell whether a name is left out of a copy. A submission may hold none that starts with a dot."""
    return name.startswith(".") or name == "__pycache__" or name.endswith(".egg-info")


def copy_folder(source: Path, target: Path) -> None:
    """Copy a folder, following links so that none dangles in the copy."""

    def ignored(parent: str, names: list[str]) -> list[str]:
        here = Path(parent).resolve()
        paths = {name: Path(parent, name) for name in names}
        loops = {name for name, path in paths.items() if path.is_symlink() and here.is_relative_to(path.resolve())}
        special = {name for name, path in paths.items() if not (os.path.isfile(path) or os.path.isdir(path))}
        return [name for name in names if _unwanted(name) or name in loops | special]

    shutil.copytree(source, target, ignore=ignored, dirs_exist_ok=True)
    for path in (target, *target.rglob("*")):  # a read-only source must not make a read-only package
        path.chmod(path.stat().st_mode | 0o200)


def export(revision: str, target: Path) -> bool:
    """Write out a commit of the checkout that this code runs from. Return False if either does not exist."""
    if not re.fullmatch(r"[0-9a-f]{7,64}", revision) or not (_PACKAGE.parent / ".git").exists():
        return False
    archive = output_of("git", "-C", str(_PACKAGE.parent), "archive", "--format=tar", revision)
    if archive is None:
        return False
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        members = [member for member in tar if not any(map(_unwanted, member.name.split("/")))]
        # The tests did not run, and their fake credentials would be listed as withheld.
        members = [member for member in members if member.name.partition("/")[0] != "tests"]
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.10.12
        tar.extractall(target, members)
    return True


def _distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("mlhpc")
    except metadata.PackageNotFoundError:
        raise InputError("mlhpc is not installed, so it cannot package its own code; install it with pip") from None


def _needs() -> list[str]:
    return [requirement for requirement in _distribution().requires or [] if "extra ==" not in requirement]


def optional_needs(extras: Collection[str]) -> list[str]:
    """Return the requirements of those of mlhpc's extras that have one of these names."""
    parts = (requirement.partition("; extra == ") for requirement in _distribution().requires or [])
    return [need for need, _, extra in parts if extra.strip("'\"") in extras]


def installed_dependencies(optional: Sequence[str]) -> dict[str, str]:
    versions = {}
    for name in (re.split(r"[^\w.-]", requirement)[0] for requirement in (*_needs(), *optional)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def installed_revision() -> str | None:
    """Return the commit that mlhpc was installed from, if it came from a git URL."""
    origin = json.loads(_distribution().read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def copy_installation(target: Path) -> None:
    """Copy the package as it is now, with a pyproject.toml that installs it again."""
    copy_folder(_PACKAGE, target / "mlhpc")
    distribution = _distribution()
    tables = [
        '[build-system]\nrequires = ["setuptools>=77"]\nbuild-backend = "setuptools.build_meta"\n',
        f'[project]\nname = "mlhpc"\nversion = "{mlhpc.__version__}"\ndependencies = {json.dumps(_needs())}\n',
        '[tool.setuptools.packages.find]\ninclude = ["mlhpc*"]\n',
        '[tool.setuptools.package-data]\n"*" = ["**/*"]\n',
    ]
    for group in sorted(distribution.entry_points.groups):
        title = "project.scripts" if group == "console_scripts" else f'project.entry-points."{group}"'
        entries = "".join(
            f'{entry.name} = "{entry.value}"\n' for entry in distribution.entry_points.select(group=group)
        )
        tables.append(f"[{title}]\n{entries}")
    (target / "pyproject.toml").write_text("\n".join(tables), encoding="utf-8")
    for file in distribution.files or []:
        if file.name == "LICENSE" and Path(str(file.locate())).is_file():
            shutil.copyfile(str(file.locate()), target / file.name)
