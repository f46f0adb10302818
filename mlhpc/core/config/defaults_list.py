"""Following a file's `defaults` list. Hydra works out the order, and we read the files.

Hydra's own reader would prefer a packaged file to the user's, trip on a byte-order mark, and read `0123` as 83. Its
Compose API would also merge what we replace whole, and clash with a caller that is a Hydra application itself.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlhpc.core.config import yaml_text
from mlhpc.errors import InputError, suggest

_PRIMARY = "this file"
_MAX_LOADS = 200  # Hydra loads each entry twice
_PACKAGE_HEADER = re.compile(r"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


class Entry(NamedTuple):
    source: Path | str  # a file, or the name of a preset
    package: str  # the section that its keys belong to
    content: Mapping[Any, Any]


class _Source(ConfigSource):
    """The files beside one file, and behind them the presets. Hydra is shown only their `defaults` lists."""

    def __init__(self, primary: Path, content: Mapping[Any, Any], preset_named: Callable[[str], str | None]) -> None:
        super().__init__("mlhpc", "mlhpc://")
        self._primary, self._preset_named = primary, preset_named
        self.contents: dict[Path | str, Mapping[Any, Any]] = {primary: content}
        self._loads = 0

    @staticmethod
    def scheme() -> str:
        return "mlhpc"

    def locate(self, name: str) -> Path | str | None:
        if name == _PRIMARY:
            return self._primary
        for suffix in (".yaml", ".yml", ""):
            file = self._primary.parent / f"{name}{suffix}"
            if file.suffix in (".yaml", ".yml") and file.is_file() and file != self._primary:
                return file
        return self._preset_named(name)

    def load_config(self, config_path: str) -> ConfigResult:
        self._loads += 1
        if self._loads > _MAX_LOADS:
            raise InputError(f"they go round in a circle, or have more than {_MAX_LOADS // 2} entries")
        found, package = self.locate(config_path), None
        assert found is not None
        if found not in self.contents:
            self.contents[found] = yaml_text.read_mapping(found) if isinstance(found, Path) else {}
        if isinstance(found, Path) and found != self._primary:
            header = _PACKAGE_HEADER.match(found.read_text("utf-8-sig", "replace")[:1000])
            package = header and header[1]
        defaults = self.contents[found].get("defaults") or []
        if "${" in str(defaults):
            raise InputError("a name there cannot be interpolated")
        if len(str(defaults)) > 100 * _MAX_LOADS:
            raise InputError(f"they have more than {_MAX_LOADS // 2} entries")
        return ConfigResult(self.provider, self.path, OmegaConf.create({"defaults": defaults}), {"package": package})

    def is_config(self, config_path: str) -> bool:
        return self.locate(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return (self._primary.parent / config_path).is_dir()

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        files = (self._primary.parent / config_path).glob("*.y*ml")
        return sorted(file.stem for file in files if file != self._primary)


def expand(
    path: Path, content: Mapping[Any, Any], benchmark: str, presets: Sequence[str], choices: Sequence[str] = ()
) -> list[Entry]:
    """Return what a file is composed of, itself included, in the order of merging.

    `choices` are words such as `hparams=fast`, which choose a file of a config group.
    """

    def preset_named(name: str) -> str | None:
        name = name.removeprefix("preset/").removeprefix(f"{benchmark}/").removesuffix(".yaml")
        return name if name in presets else None

    source, repository = _Source(path, content, preset_named), ConfigRepository(ConfigSearchPathImpl())
    repository.get_sources().append(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of what Hydra 1.0 did differently
            chosen = OverridesParser.create().parse_overrides(list(choices))
            defaults = create_defaults_list(repository, _PRIMARY, chosen, prepend_hydra=False, skip_missing=False)
    except MissingConfigException as error:
        missing = Path(str(error.missing_cfg_file))
        known = [*(str(missing.with_name(name)) for name in source.list(str(missing.parent), None)), *presets]
        raise InputError(
            f"{path}: its defaults name {missing}, which is neither a file beside it nor a preset; "
            f"{suggest(str(missing), known)}"
        ) from None
    except (InputError, HydraException, OmegaConfBaseException, AssertionError, OSError, ValueError) as error:
        reason = " ".join(str(error).split()).replace(_PRIMARY, path.name) or "an entry is not a name"
        raise InputError(f"{path}: its defaults cannot be composed: {reason}") from None
    entries = []
    for default in defaults.defaults:
        found = source.locate(str(default.config_path))
        assert found is not None
        entries.append(Entry(found, default.package or "", source.contents[found]))
    return entries
