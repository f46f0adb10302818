"""What the user asked for: preset, site, file and command line, checked and merged."""

import contextlib
import dataclasses
import difflib
import functools
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mlhpc import configs
from mlhpc.core.config import loader, schema, yaml_text
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data import packed
from mlhpc.errors import InputError, suggest
from mlhpc.launch.config import axes as grids
from mlhpc.launch.config.axes import SEED, Axes
from mlhpc.launch.config.settings import COMMAND_WORDS, KINDS, SWEEP, THROUGHPUT, TTS, Launch, Site

Values = dict[str, Any]
_SITES = configs.FOLDER / "sites"
_OURS = {"launch": Launch, "site": Site}
_MOST_POINTS, _MOST_GRID_RUNS = 1000, 20_000
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Request:
    description: Description
    metric: str  # SWEEP for a grid; a sweep over sizes is a time to solution at each
    settings: Settings  # of a grid, its first run's
    launch: Launch
    site: Site
    out: Path
    values: Values  # all that was given beyond the preset, as plain data: enough to ask again
    axes: Axes = field(default_factory=dict)  # of a grid, beside `values`

    @property
    def ranks(self) -> int:
        return max(self.launch.ranks)

    @property
    def count(self) -> int:
        """Of runs or instances."""
        if self.axes:
            return math.prod(map(len, self.axes.values())) * (self.launch.runs or 1)
        return self.launch.runs or self.launch.instances or self.description.rules.runs

    @property
    def at_once(self) -> int:
        return self.count if self.metric in (THROUGHPUT, SWEEP) else 1

    def with_values(self, **changes: Any) -> "Request":
        values = _merged(_schema(self.description), self.values, changes)
        return _built(self.description, self.metric, values, self.axes)

    def at(self, point: Values, out: Path) -> "Request":
        """One point of a grid, as a time to solution."""
        values = _at(self.description, self.values, {**point, "out": str(out)})
        return _built(self.description, TTS, values, {})

    def identity(self) -> Values:
        """What runs must have in common to belong to one result."""
        values = {**schema.flat(self.settings), "launch.ranks": self.launch.ranks, "benchmark": self.description.name}
        return {key: value for key, value in values.items() if not re.match(r"(out|seed|resume)$|timeout\.", key)}


@functools.cache
def _schema(description: Description) -> Any:
    sections = [(name, kind, field(default_factory=kind)) for name, kind in _OURS.items()]
    return dataclasses.make_dataclass("LaunchSettings", sections, bases=(description.settings,))


def _plain(value: Any, key: str = "") -> Any:
    """Paths as text. Text that would break a line of a script is refused."""
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, key) for item in value]
    if isinstance(value, str | Path) and _UNPRINTABLE.search(str(value)):
        raise InputError(f"{key} holds a line break or another unprintable character, in {str(value)!r}; take it out")
    return str(value) if isinstance(value, Path) else value


def _split(section: Values, name: str, key: str, lines: bool = False) -> None:
    """A list may be written as one text: arguments as in a shell, and shell code by lines."""
    if isinstance(text := section.get(name), str):
        try:
            section[name] = list(filter(str.strip, text.splitlines())) if lines else shlex.split(_plain(text, key))
        except ValueError as error:
            raise InputError(f"cannot split {key} into words: {str(error).lower()} in {text!r}") from None


def _checked(kind: Any, values: Values) -> Values:
    """The site's name or file, which shares the key `site` with the section, is kept as `site_name`."""
    name = values.pop("site") if isinstance(values.get("site"), str) else None
    values = loader.nested(values)
    if isinstance(site := values.get("site"), dict):
        for key in (*COMMAND_WORDS, "setup"):
            _split(site, key, f"site.{key}", lines=key == "setup")
        if isinstance(site.get("container"), dict):
            _split(site["container"], "args", "site.container.args")
            _split(site["container"], "mounts", "site.container.mounts")
        _plain({key: site[key] for key in ("modules", "exclude") if key in site}, "site")  # before they are split
    return {**_plain(schema.checked(kind, values)), **({} if name is None else {"site_name": name})}


def _site_value(kind: Any, key: str, text: str) -> Any:
    if schema.kind_of(kind, key) in (str, Path) or not text.startswith(("[", "{")):
        return None if text == "null" else text
    try:  # in a list a colon is text, as in [--gres=gpu:4]
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else yaml_text.parse_value(text, key)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"cannot read {key}={text}; write a list as [a,b], with odd words in quotes") from None


def _read_pairs(kind: Any, pairs: Sequence[str]) -> Values:
    site: Values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if equals and key.partition(".")[0] == "site":
            site[key] = text if key == "site" else _site_value(kind, key, text)
    rest = [pair for pair in pairs if "=" not in pair or pair.partition("=")[0] not in site]
    return {**_plain(loader.read_pairs(kind, rest)), **_checked(kind, site)}


def _site_hint(name: str, shipped: Iterable[str], config_file: Path | None) -> str:
    """A file's name may lack its suffix, be misspelt, or be meant as beside the file that gives it."""
    path = Path(os.path.expanduser(name))
    for folder in (path.parent, *([config_file.parent / path.parent] if config_file else [])):
        with contextlib.suppress(OSError):
            stems = {file.stem: file for file in sorted(folder.glob("*.y*ml")) if file != config_file}
            for stem in difflib.get_close_matches(path.stem, stems, n=1, cutoff=0.8):
                return f"did you mean {stems[stem]}?"
    return suggest(name, shipped)


def _read_site(description: Description, name: str, config_file: Path | None) -> Values:
    """A site's own keys stand at the top of its file, beside any other settings."""
    shipped = {path.stem: path for path in sorted(_SITES.glob("*.yaml"))}
    path = shipped.get(name) or Path(os.path.expanduser(name))
    if not path.is_file():
        raise InputError(f"site {name!r} is neither a file nor a known site; {_site_hint(name, shipped, config_file)}")
    own = {entry.name for entry in dataclasses.fields(Site)}
    known = own | {entry.name for entry in dataclasses.fields(_schema(description))}

    def check(values: Values) -> Values:
        if not values:
            raise InputError("it holds no settings; write some, or give site=slurm")
        heads = {key: str(key).partition(".")[0] for key in values}
        if odd := [head for head in heads.values() if head not in known]:
            raise InputError(f"unknown setting {odd[0]!r}; {suggest(odd[0], sorted(known))}")
        layer = _checked(
            _schema(description), {f"site.{key}" if heads[key] in own else key: value for key, value in values.items()}
        )
        site = layer.setdefault("site", {})
        if (other := layer.get("site_name")) and (other in shipped or os.path.isfile(other)) and other not in KINDS:
            raise InputError(f"it names the site {other}, so it is no site file itself; give it as --config {name}")
        usual = "mpi" if site.get("hosts") or site.get("hostfile") else "slurm"
        site.setdefault("kind", layer.pop("site_name", usual))
        return schema.checked(_schema(description), layer)

    return _plain(loader.read_file(description, path, check))


def _merged(kind: Any, base: Values, layer: Values) -> Values:
    values = schema.merged(kind, base, layer)
    if variables := (layer.get("site") or {}).get("env"):
        values["site"] = {**values["site"], "env": {**base.get("site", {}).get("env", {}), **variables}}
    return values


def _at(description: Description, values: Values, point: Values) -> Values:
    for key in sorted(point, key=len):  # a section before the keys in it
        values = _merged(_schema(description), values, loader.nested({key: point[key]}))
    return values


def _built(description: Description, metric: str, values: Values, axes: Axes) -> Request:
    first = _at(description, values, {key: tried[0] for key, tried in axes.items()})
    checked = schema.checked(_schema(description), first)
    settings = loader.combine(description, [{key: value for key, value in checked.items() if key not in _OURS}])
    launch, site = schema.built(Launch, checked.get("launch", {})), schema.built(Site, checked.get("site", {}))
    return Request(description, metric, settings, launch, site, settings.out or Path(), values, axes)


def _refuse_misfits_of_grid(request: Request) -> None:
    launch, points = request.launch, math.prod(len(tried) for key, tried in request.axes.items() if key != SEED)
    if len(launch.ranks) > 1:
        raise InputError(f"all runs of a grid have one size; give launch.ranks one of {launch.ranks}")
    if launch.instances is not None or launch.separate_jobs:
        key = "separate_jobs" if launch.separate_jobs else "instances"
        raise InputError(f"a grid takes no launch.{key}: it is one job, and site.nodes limits its runs at a time")
    if launch.runs is not None and SEED in request.axes:
        raise InputError("a list of seeds and launch.runs both say how often to run a point; give one of them")
    if points > _MOST_POINTS or request.count > _MOST_GRID_RUNS:
        raise InputError(
            f"this grid has {points:,} points and {request.count:,} runs, and the most are {_MOST_POINTS:,} and "
            f"{_MOST_GRID_RUNS:,}; shorten its lists"
        )


def _refuse_misfits(request: Request) -> None:
    launch = request.launch
    if request.axes:
        _refuse_misfits_of_grid(request)
    if request.settings.resume:
        raise InputError(
            "a resumed run has no valid time, so a launch does not resume; leave resume out, and for research "
            "set launch.requeues"
        )
    if request.metric == TTS and launch.instances is not None:
        raise InputError("launch.instances is for `mlhpc launch throughput`; a time to solution takes launch.runs")
    if request.metric == THROUGHPUT and (launch.runs is not None or launch.separate_jobs):
        key = "separate_jobs" if launch.separate_jobs else "runs"
        raise InputError(f"launch.{key} is for `mlhpc launch tts`; a throughput takes launch.instances")
    if request.metric == THROUGHPUT and len(launch.ranks) > 1:
        raise InputError(f"all instances of a throughput have one size; give launch.ranks one of {launch.ranks}")
    if launch.separate_jobs and request.site.kind != "slurm":
        raise InputError(f"launch.separate_jobs needs Slurm, and this site is {request.site.kind}; add site=slurm")
    if launch.requeues and request.site.kind != "slurm":
        raise InputError(f"launch.requeues needs Slurm, and this site is {request.site.kind}; add site=slurm")
    if launch.requeues and (request.metric == THROUGHPUT or launch.separate_jobs):
        what = "launch.separate_jobs" if launch.separate_jobs else "a throughput"
        raise InputError(f"launch.requeues does not go with {what}; `mlhpc launch sweep` runs many in one such job")
    if launch.spare_nodes and not (request.site.kind == "slurm" or request.site.hosts or request.site.hostfile):
        raise InputError("launch.spare_nodes needs several nodes; add site=slurm, or site=mpi with site.hosts")


def _read_layers(
    description: Description, file: Path | None, pairs: Sequence[str], is_sweep: bool
) -> tuple[list[Values], Axes]:
    """The file's settings and the command line's, apart from the axes that they give a sweep."""
    kind, filed, typed = _schema(description), Axes(), Axes()

    def check(values: Values) -> Values:
        usual = {entry.name for entry in dataclasses.fields(kind)}
        if keys := [entry.name for entry in dataclasses.fields(Site) if entry.name in values.keys() - usual]:
            raise InputError(f"{keys[0]} is a site's setting; give this file as site={file}, or write site.{keys[0]}")
        return _checked(kind, grids.from_file(kind, values, filed) if is_sweep else values)

    layers = [loader.read_file(description, file, check)] if file else []
    layers.append(_read_pairs(kind, grids.from_pairs(kind, pairs, typed) if is_sweep else pairs))
    kept = {key: tried for key, tried in filed.items() if not grids.overridden(key, layers[-1])}
    return layers, _plain(kept | typed)


def load(description: Description, metric: str, file: Path | None, pairs: Sequence[str]) -> Request:
    kind = _schema(description)
    layers, axes = _read_layers(description, file, pairs, metric == SWEEP)
    names = [layer.pop("site_name") for layer in layers if "site_name" in layer]
    layers.insert(0, _read_site(description, names[-1] if names else "local", file))
    if axes:  # never an entry, and one run's flush would slow the others
        layers = [{"cache": {"flush": False}}, *layers, {"submission": {"division": "open"}}]
    values: Values = functools.reduce(functools.partial(_merged, kind), layers, {})
    every = "30min" if values.get("launch", {}).get("requeues") else "never"
    values = _merged(kind, {"checkpoint": {"every": every}}, values)
    request = _built(description, TTS if metric == SWEEP and not axes else metric, values, axes)
    _refuse_misfits(request)
    if request.settings.out is not None:
        return request
    # Named after its settings, so that the same launch finds its campaign again.
    identity = [request.identity(), request.site.kind, *sorted(pair for pair in axes.items() if pair[0] != SEED)]
    name = f"{description.name}-{request.metric}-{packed.digest(identity)[:6]}"
    return request.with_values(out=_plain(Path("runs", name).absolute(), "out"))
