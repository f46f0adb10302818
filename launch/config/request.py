"""What the user asked for: preset, site, files and command line, checked and merged."""

import dataclasses
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc import configs
from mlhpc.core.config import layers, loader, merging, overrides, schema
from mlhpc.core.config.layers import Layer
from mlhpc.core.config.merging import Values
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data import packed
from mlhpc.errors import InputError, suggest
from mlhpc.formats.redaction import Redactor
from mlhpc.formats.run_folder import fresh_name
from mlhpc.launch.config import axes as grids
from mlhpc.launch.config.axes import MAX_POINTS, MAX_RUNS, SEED, Axes
from mlhpc.launch.config.settings import BENCH, COMMAND_WORDS, KINDS, RUN, SWEEP, THROUGHPUT, TTS, Bench, Launch, Site
from mlhpc.utils.files import nearest_path

_SITES = {path.stem: path for path in sorted((configs.FOLDER / "sites").glob("*.yaml"))}
_OURS = {"launch": Launch, "site": Site, "bench": Bench}
_BENCH_BYTES, _BENCH_SAMPLES = 32e6, (4, 64)  # a bench generates about this much, within this many training samples
_SITE_KEYS = [entry.name for entry in dataclasses.fields(Site)]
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
    bench: Bench = field(default_factory=Bench)

    @property
    def run_values(self) -> Values:
        """Return those of the given values that `mlhpc train` takes."""
        return {key: value for key, value in self.values.items() if key not in _OURS}

    @property
    def ranks(self) -> int:
        return max(self.launch.ranks)

    @property
    def count(self) -> int:
        """Return the number of runs or instances."""
        if self.axes:
            return math.prod(map(len, self.axes.values())) * (self.launch.runs or 1)
        return self.launch.runs or self.launch.instances or self.description.rules.runs

    @property
    def at_once(self) -> int:
        return self.count if self.metric in (THROUGHPUT, SWEEP) else 1

    def with_values(self, **changes: Any) -> "Request":
        values = merging.merged(_schema(self.description), self.values, changes)
        return _built(self.description, self.metric, values, self.axes)

    def at(self, point: Values, out: Path) -> "Request":
        """Return one point of a grid, as a time to solution."""
        values = _at(self.description, self.values, {**point, "out": str(out)})
        return _built(self.description, TTS, values, {})

    def without_secrets(self, message: str) -> str:
        """Clean a failure's message. A wrapper or a launcher may have quoted the site's arguments or variables."""
        redactor = Redactor()
        redactor.settings({"site": schema.plain(self.site), "cache": schema.plain(self.settings.cache)})
        return redactor.text(message)

    def identity(self) -> Values:
        """Return what runs must have in common to belong to one result."""
        values = {**schema.flat(self.settings), "launch.ranks": self.launch.ranks, "benchmark": self.description.name}
        free = re.compile(r"(out|seed|resume|tensorboard|checkpoint\.best)$|timeout\.")
        return {key: value for key, value in values.items() if not free.match(key)}


def _schema(description: Description) -> Any:
    return loader.extended(description, **_OURS)


def _plain(values: Any, key: str = "") -> Any:
    """Return values with paths as text. Text that would break a line of a script is refused."""

    def plain(place: merging.Place, leaf: Any) -> Any:
        if isinstance(leaf, str | Path) and _UNPRINTABLE.search(str(leaf)):
            name = merging.dotted((key, *place))
            raise InputError(
                f"{name} holds a line break or another unprintable character, in {str(leaf)!r}; take it out"
            )
        return schema.plain(leaf)

    return merging.mapped(values, plain)


def _split(section: Values, name: str, key: str, lines: bool = False) -> None:
    """Split a list that is written as one text: arguments as in a shell, and shell code by lines."""
    if isinstance(text := section.get(name), str):
        try:
            section[name] = list(filter(str.strip, text.splitlines())) if lines else shlex.split(_plain(text, key))
        except ValueError as error:
            raise InputError(f"cannot split {key} into words: {str(error).lower()} in {text!r}") from None


def _without_site_name(layer: Layer) -> tuple[Layer, str | None]:
    """Remove the site's name or file, which uses the same key as the `site` section. Split its lists."""
    values = dict(layer.values)
    name = values.pop("site") if isinstance(values.get("site"), str) else None
    with layer.naming_origin():
        values = schema.nested(values)
        if isinstance(site := values.get("site"), dict):
            for key in (*COMMAND_WORDS, "setup"):
                _split(site, key, f"site.{key}", lines=key == "setup")
            if isinstance(site.get("container"), dict):
                _split(site["container"], "args", "site.container.args")
                _split(site["container"], "mounts", "site.container.mounts")
            _plain({key: site[key] for key in ("modules", "exclude") if key in site}, "site")  # before they are split
    return layer.with_values(values), name


def _site_hint(name: str, named_in: Path | None) -> str:
    """Suggest a site for a name that may be misspelt, lack its suffix, or be relative to a config file."""
    path = Path(os.path.expanduser(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"))
    for file in [path, named_in.parent / path] if named_in else [path]:
        if (meant := nearest_path(file)) not in (None, named_in):
            return f"did you mean {meant}?"
    return suggest(name, _SITES)


def _site_file(name: str, named_in: Path | None) -> Path:
    path = _SITES.get(name) or Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise InputError(f"site {name!r} is neither a file nor a known site; {_site_hint(name, named_in)}")
    return path


def _read_site(description: Description, path: Path) -> list[Layer]:
    """Read a site's file, which has the site's own keys at its top, beside any other settings."""
    kind, found, site_kind = _schema(description), [], "slurm"
    known = sorted({*_SITE_KEYS, *(entry.name for entry in dataclasses.fields(kind))})
    for written in layers.read_file(description, kind, path):
        values = {}
        for key, value in written.values.items():
            head = str(key).partition(".")[0]
            if head not in known:
                raise InputError(f"{written.origin}: unknown setting {head!r}; {suggest(head, known)}")
            values[f"site.{key}" if head in _SITE_KEYS else key] = value
        layer, other = _without_site_name(written.with_values(values))
        if other not in (None, *KINDS) and (other in _SITES or os.path.isfile(other)):
            raise InputError(
                f"{path}: it names the site {other}, so it is no site file itself; give it as --config {path}"
            )
        site = layer.values.get("site")
        if isinstance(site, dict) and (site.get("hosts") or site.get("hostfile")):
            site_kind = "mpi"
        site_kind = other or site_kind
        found.append(layer)
    if not any(layer.values for layer in found) and other is None:
        raise InputError(f"{path}: it holds no settings; write some, or give site=slurm")
    return [Layer({"site.kind": site_kind}, path), *found]


def _at(description: Description, values: Values, point: Values) -> Values:
    keys = sorted(point, key=len)  # a section before the keys in it
    return merging.merged(_schema(description), values, *(schema.nested({key: point[key]}) for key in keys))


def _built(description: Description, metric: str, values: Values, axes: Axes) -> Request:
    first = _at(description, values, {key: tried[0] for key, tried in axes.items()})
    checked = schema.checked(_schema(description), first)
    settings = loader.combine(description, [{key: value for key, value in checked.items() if key not in _OURS}])
    launch, site = schema.built(Launch, checked.get("launch", {})), schema.built(Site, checked.get("site", {}))
    bench = schema.built(Bench, checked.get("bench", {}))
    return Request(description, metric, settings, launch, site, settings.out or Path(), values, axes, bench)


def _refuse_misfits_of_grid(request: Request) -> None:
    launch, points = request.launch, math.prod(len(tried) for key, tried in request.axes.items() if key != SEED)
    if len(launch.ranks) > 1:
        raise InputError(f"all runs of a grid have one size; give launch.ranks one of {launch.ranks}")
    if launch.instances is not None or launch.separate_jobs:
        key = "separate_jobs" if launch.separate_jobs else "instances"
        raise InputError(f"a grid takes no launch.{key}: it is one job, and site.nodes limits its runs at a time")
    if launch.runs is not None and SEED in request.axes:
        raise InputError("a list of seeds and launch.runs both say how often to run a point; give one of them")
    if points > MAX_POINTS or request.count > MAX_RUNS:
        raise InputError(
            f"this grid has {points:,} points and {request.count:,} runs, and the most are {MAX_POINTS:,} and "
            f"{MAX_RUNS:,}; shorten its lists"
        )


def _refuse_misfits(request: Request) -> None:
    launch = request.launch
    if request.axes:
        _refuse_misfits_of_grid(request)
    if request.metric != BENCH and request.values.get("bench"):
        raise InputError(f"bench.{next(iter(request.values['bench']))} is for `mlhpc bench`; leave it out here")
    if request.metric == BENCH and (request.settings.resume or request.settings.profile.steps):
        key = "resume" if request.settings.resume else "profile.steps"
        raise InputError(f"a bench keeps no run, so it takes no {key}; use `mlhpc train` for that")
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


def _read_layers(
    description: Description, files: loader.Files, words: Sequence[str], is_sweep: bool
) -> tuple[list[Layer], Axes]:
    """Return the site's settings, the files' and the command line's, apart from the axes that they give a sweep."""
    kind, found, axes = _schema(description), list[Layer](), Axes()
    site_name, named_in = "local", None
    site_only = set(_SITE_KEYS) - {entry.name for entry in dataclasses.fields(kind)}
    value_of = grids.parse_value if is_sweep else overrides.parse_value
    for layer in loader.read_layers(description, kind, files, words, value_of):
        if misplaced := [key for key in layer.values if key in site_only]:
            file, key = layer.origin, misplaced[0]
            raise InputError(f"{file}: {key} is a site's setting; give this file as site={file}, or write site.{key}")
        layer, own_axes = grids.split(kind, layer) if is_sweep else (layer, {})
        layer, name = _without_site_name(layer)
        axes = {key: tried for key, tried in axes.items() if not grids.is_given_by(layer.values, key)} | own_axes
        if "preset" in own_axes:
            found = [earlier for earlier in found if not earlier.is_preset]
        if name is not None:
            site_name, named_in = name, layer.origin
        found.append(layer)
    return [*_read_site(description, _site_file(site_name, named_in)), *found], axes


def _resolve(description: Description, given: Values, axes: Axes) -> tuple[Values, Axes]:
    """Resolve interpolations once for all runs, since a job gets its settings as stored text."""
    kind = _schema(description)
    if not merging.expressions_in({"given": given, "axes": axes}):
        return given, axes
    given = schema.nested({key: value for key, value in schema.flattened(kind, given).items() if key not in axes})
    given = loader.resolve(description, kind, given, varied=axes)

    def resolved(key: str, value: Any) -> Any:
        if not merging.expressions_in({key: value}):
            return value
        values = loader.resolve(description, kind, _at(description, given, {key: value}), varied=axes.keys() - {key})
        return merging.item_at(values, key.split("."))

    return given, {key: [resolved(key, value) for value in tried] for key, tried in axes.items()}


def _bench_defaults(description: Description) -> Layer:
    """Return what lies beneath all that a bench is given: the reference's recipe, a fixed seed, and full samples."""
    values: Values = {"seed": 1, "submission.division": "open"}
    if loader.REFERENCE_PRESET in description.preset_names:
        values["preset"] = loader.REFERENCE_PRESET
    official = description.settings().data.generate.OFFICIAL_SIZE
    return Layer(values | {f"data.generate.{key}": value for key, value in official.items()})


def _with_few_samples(request: Request) -> Request:
    """Generate only a few samples for a bench, which goes round them."""
    data, (fewest, most) = request.settings.data, _BENCH_SAMPLES
    count = min(max(round(_BENCH_BYTES / (data.generate.sample_bytes or 1)), fewest), most)
    counts = {"train": max(count, request.ranks) if data.on_device else count, "validation": max(2, count // 4)}
    return request.with_values(data={"generate": counts | request.values.get("data", {}).get("generate", {})})


def load(
    description: Description, metric: str, files: loader.Files, words: Sequence[str], always_grid: bool = False
) -> Request:
    """Read a launch's settings. With `always_grid`, a sweep that varies nothing is a grid of one point."""
    kind = _schema(description)
    written, axes = _read_layers(description, files, words, metric == SWEEP)
    if metric == BENCH:
        written.insert(0, _bench_defaults(description))
    values, axes = map(_plain, _resolve(description, loader.merge(kind, written), axes))
    for key, tried in axes.items():
        grids.check(key, tried)
    if always_grid and not axes and len(values.get("launch", {}).get("ranks", [])) < 2:
        axes = {"preset": [_built(description, metric, values, {}).settings.preset]}
    defaults: Values = {"checkpoint": {"every": "30min" if values.get("launch", {}).get("requeues") else "never"}}
    if axes:  # a grid is never submitted, and one run's flush would slow the others
        defaults["cache"] = {"flush": False}
        if "best" not in values.get("checkpoint", {}) and "checkpoint.best" not in axes:
            defaults["checkpoint"]["best"], defaults["launch"] = True, {"keep_only_winner": True}
        values = merging.merged(kind, values, {"submission": {"division": "open"}})
    values = merging.merged(kind, defaults, values)
    request = _built(description, TTS if metric == SWEEP and not axes else metric, values, axes)
    _refuse_misfits(request)
    if metric == BENCH:  # its ranks may have been started already, and then only the first can name the folder
        return _with_few_samples(request)
    if request.settings.out is not None:
        return request
    # Named after its settings, so that the same launch finds its campaign again.
    identity = [request.identity(), request.site.kind, *sorted(pair for pair in axes.items() if pair[0] != SEED)]
    name = f"{description.name}-{request.metric}-{packed.digest(identity)[:6]}"
    if metric == RUN:  # it has no campaign
        name = fresh_name(description.name)
    return request.with_values(out=_plain(Path("runs", name).absolute(), "out"))


def all_settings(request: Request) -> Values:
    """Return every setting of a launch as resolved, with a list for each axis."""
    sections = [name for name in _OURS if name != "bench" or request.metric == BENCH]
    everything = {**schema.plain(request.settings), **{name: schema.plain(getattr(request, name)) for name in sections}}
    for key, tried in sorted(request.axes.items(), reverse=True):  # the keys in a section before the section
        *parents, name = key.split(".")
        merging.item_at(everything, parents)[name] = tried
    return everything
