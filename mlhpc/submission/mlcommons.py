"""MLCommons' own checkers, called so that they change no file, print nothing and open only their own rule files.

Each is a private instance of the library's module, in which a few global names are bound to ours. The checks are the
library's, and other users of mlperf-logging in the process see no difference.
"""

import functools
import glob
import importlib.util
import json
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import yaml
from mlperf_logging.compliance_checker.mlp_parser.ruleset_300 import LogLine

from mlhpc.errors import RunError
from mlhpc.formats.logs import Record
from mlhpc.submission.findings import Finding

_LOCK = threading.RLock()  # the compliance checker queues its rule files in a module-level list
_errors: list[str] = []  # what the checkers report through `logging.error`


def _ignore(*_: Any) -> None:
    return None


def _note_error(message: str, *values: Any) -> None:
    _errors.append((message % values).strip())


def _instance(name: str, **bindings: Any) -> Any:
    spec = importlib.util.find_spec(f"mlperf_logging.{name}")
    if spec is None or spec.loader is None:
        raise RunError(f"this mlperf-logging has no {name}; install mlhpc again, so that pip picks one that fits")
    module: ModuleType = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(bindings, logging=SimpleNamespace(info=_ignore, warning=_ignore, error=_note_error))
    return module


@functools.cache
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<rule>", mode)


@functools.cache
def _rule_file(path: str) -> Any:
    return yaml.load(Path(path).read_text(encoding="utf-8"), Loader=yaml.BaseLoader)


@functools.cache
def _compliance() -> Any:
    # The library parses its rule files anew for each log, and compiles each rule anew for each record.
    module = _instance(
        "compliance_checker.mlp_compliance",
        yaml=SimpleNamespace(load=lambda file, Loader: _rule_file(file.name), BaseLoader=None),
        eval=lambda source, *scopes: eval(_compiled(source, "eval"), *scopes),
        exec=lambda source, *scopes: exec(_compiled(source, "exec"), *scopes),
    )
    home = Path(module.__file__).parent
    shipped = {path.relative_to(home).as_posix() for path in home.glob("hpc_*/*.yaml")}

    def enqueue_config(name: str) -> None:
        # Rule files hold Python, and the logged division, benchmark and scheduler name the next one.
        # A value that names no shipped file has just failed its own check.
        if name in shipped:
            module.enqueued_configs.append(name)

    module.enqueue_config = enqueue_config
    return module


def _complaint(key: str | None, message: str, records: Sequence[Record], path: Path) -> Finding:
    """Turn one of the checker's messages into a finding, without its dump of internal state."""
    line = re.match(r"CHECK for '\w+' failed in line (\d+)", message)
    test = re.search(r"^failed test: (.*)|^Failed executing CHECK code:\n(.*)", message, re.MULTILINE)
    record = next((r for r in records if (r.order == int(line[1]) if line else r.key == key)), None)
    if test and record:
        message = f"{key} = {json.dumps(record.value)[:80]} fails the test {(test[1] or test[2]).strip()}"
    elif message.startswith("Required AT_LEAST_ONE occurrence of") and " or " in message:
        # The checker lists these names, and the values cut off below, in an order that changes from call to call.
        message = "Required one of " + " or ".join(sorted(re.findall(r"'\w+'", message)))
    message = re.sub(r"(different values): .*", r"\1", message.partition("\n")[0])
    return Finding("noncompliant", f"not compliant: {message[:300]}", path, record.line if record else None)


def compliance(records: Sequence[Record], rule_set: str, path: Path) -> list[Finding]:
    """Return the compliance checker's objections to a log's records."""
    lines = [LogLine("", r.time_ms, r.key, {"value": r.value, "metadata": r.metadata}, r.order) for r in records]
    with _LOCK:
        module = _compliance()
        module.enqueued_configs.clear()
        checker = module.make_checker("hpc", rule_set, True, False)
        try:
            checker.check_loglines(lines, f"hpc_{rule_set}/common.yaml")
        except Exception as error:  # a null or textual quality value, for one
            checker.put_message(f"a value stops the checker: {type(error).__name__}: {error}")
    messages = [*checker.overwritable.items(), *((None, message) for message in checker.not_overwritable)]
    complaints = {_complaint(key, message, records, path) for key, message in messages}
    return sorted(complaints, key=lambda found: (found.line is None, found.line or 0, found.message))


def _objections(passes: Callable[[], bool]) -> list[str]:
    with _LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, where too few runs leave a mean of nothing
        _errors.clear()
        _compliance().enqueued_configs.clear()
        try:
            return [] if passes() else list(_errors) or ["the checker gives no reason"]
        except Exception as error:
            return [*_errors, f"the checker stops with {type(error).__name__}: {error}"]


@functools.cache
def _seed_checker() -> Any:
    return _instance("package_checker.seed_checker", warnings=SimpleNamespace(warn=_ignore)).SeedChecker


@functools.cache
def _package_checker() -> Any:
    # The convergence checker's verdict can depend on the order in which it reads the logs.
    in_order = SimpleNamespace(glob=lambda pattern, recursive: sorted(glob.glob(pattern)))
    convergence = _instance("rcp_checker.rcp_checker", glob=in_order)
    return _instance(
        "package_checker.package_checker",
        mlp_compliance=_compliance(),
        rcp_checker=convergence,
        SeedChecker=_seed_checker(),
        PowerChecker=_instance("package_checker.power_checker").PowerChecker,
    )


def seed_objections(logs: Sequence[Path], rule_set: str) -> list[str]:
    reports = _objections(lambda: _seed_checker()(rule_set).check_seeds([str(log) for log in logs]))
    # One report joins all reasons, and quotes damaged lines in between.
    reasons = re.findall(r"(?:Result file|Error found when).*", "\n".join(reports))
    return reasons or reports


def system_objections(path: Path, rule_set: str) -> list[str]:
    checker = _instance("system_desc_checker.system_desc_checker", open=functools.partial(open, encoding="utf-8"))
    return _objections(lambda: checker.check_system_desc(str(path), "hpc", rule_set)[0])


def package_objections(
    logs: Mapping[str, Path], power: Path, place: str, division: str, rule_set: str, rcp_bypass: bool
) -> list[str]:
    """Run the package checker, but not its seed check, on one result whose `place` is <strong or weak>/<benchmark>.

    The checker rewrites scaling.json, so it gets a scratch tree of links.
    """
    with tempfile.TemporaryDirectory(prefix="mlhpc-") as scratch:
        folder = Path(scratch, "results", "system", place)
        folder.mkdir(parents=True)
        Path(scratch, "systems").mkdir()
        Path(scratch, "systems", "system.json").write_text(json.dumps({"division": division}))
        for name, log in logs.items():
            (folder / name).symlink_to(log.absolute())
        if power.is_dir():
            (folder / "power").symlink_to(power.absolute())
        check = _package_checker().check_training_result_files
        reports = _objections(
            lambda: check(scratch, "hpc", rule_set, True, False, rcp_bypass, False, seed_checker_bypass=True)
        )
        return [report.replace(str(folder), place).replace(scratch, "") for report in reports]
