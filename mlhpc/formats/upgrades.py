"""How a file of an older format becomes one of the next. No other module knows what older files looked like.

Each function takes a stored document, which a person may have edited, and returns the fields to add or replace.
"""

import re
from typing import Any

from mlhpc.formats.reasons import Deviation, Reason, StopReason
from mlhpc.utils import variables

Document = dict[str, Any]

# Version 1 stored sentences without codes. These are its sentences, and must not follow any later rewording.
_DEVIATIONS_OF_VERSION_1 = {
    r"the data is generated": Deviation.GENERATED_DATA,
    r"samples have the shape \((?P<shape>[0-9, ]+)\), not .*": Deviation.SAMPLE_SHAPE,
    r"(?P<count>[0-9][0-9,]{0,24}) \w+ samples, not .*": Deviation.SAMPLE_COUNT,
    r".* is not an MLPerf HPC benchmark": Deviation.NOT_MLPERF,
    r"the target is (?P<number>[0-9]+(\.[0-9]+)?(e[+-][0-9]{2})?), not .*": Deviation.TARGET,
    r"it starts from given weights": Deviation.GIVEN_WEIGHTS,
    r"max_steps can cut an epoch short": Deviation.MAX_STEPS,
    r"it was resumed|launch\.requeues resumes runs.*": Deviation.RESUMED,
    r"the closed division .*": Deviation.CLOSED_DIVISION,
    r"caches were not flushed|cache\.flush is off": Deviation.CACHE_NOT_FLUSHED,
    r"it is a point of a sweep": Deviation.SWEEP_POINT,
    r"`mlhpc package` refuses logs without .*": Deviation.UNNAMED_SUBMITTER,
    r"too few (runs|instances): .*": Deviation.TOO_FEW_RUNS,
    r"(hparams|data)\.\w+ is not the reference's.*": Deviation.MODEL,
}
_ENDINGS_OF_VERSION_1 = {
    "the target was met": StopReason.TARGET,
    "max_epochs was reached": StopReason.MAX_EPOCHS,
    "max_steps was reached": StopReason.MAX_STEPS,
}


def _coded(text: str) -> Reason:
    for pattern, code in _DEVIATIONS_OF_VERSION_1.items():
        if match := re.fullmatch(pattern, text):
            stated = match.groupdict()
            if "shape" in stated:
                return Reason(code, text, tuple(map(int, re.findall("[0-9]{1,18}", stated["shape"]))))
            if "count" in stated:
                return Reason(code, text, int(stated["count"].replace(",", "")))
            return Reason(code, text, float(stated["number"]) if "number" in stated else None)
    return Reason(Deviation.OTHER, text)


def _deviations(sentences: Any) -> Document:
    listed = sentences if isinstance(sentences, list) else []
    return {"deviations": [_coded(str(sentence)).document() for sentence in listed]}


def _stop_reason(outcome: Document) -> Document:
    """Return the code for a stored sentence, which a launch may have extended after a semicolon or replaced."""
    by_status = {"success": StopReason.TARGET, "aborted": StopReason.SIGNAL, "failed": StopReason.ERROR}
    code = by_status.get(str(outcome.get("status")))
    if code is StopReason.SIGNAL:
        code = _ENDINGS_OF_VERSION_1.get(str(outcome.get("reason")).partition(";")[0], code)
    return {"stop_reason": code and code.value}


def add_codes_to_result(result: Document) -> Document:
    return _deviations(result.get("unofficial_because")) | _stop_reason(result)


def add_codes_to_run_record(record: Document) -> Document:
    return _deviations(record.get("reasons"))


def add_codes_to_manifest(manifest: Document) -> Document:
    return _deviations(manifest.get("departures"))


def _with_dollars_doubled(value: Any, *keys: str) -> Any:
    """Return a copy in which the texts that `keys` lead to expand to what they were. Version 1 expanded nothing."""
    if isinstance(value, dict):
        chosen = keys[:1] or value.keys()
        return {key: _with_dollars_doubled(item, *keys[1:]) if key in chosen else item for key, item in value.items()}
    if keys:
        return value
    if isinstance(value, list):
        return list(map(_with_dollars_doubled, value))
    return variables.escaped(value) if isinstance(value, str) else value


def upgrade_settings(settings: Document) -> Document:
    data = settings.get("data")
    if isinstance(data, dict) and any(map(data.get, ("dir", "train_dir", "val_dir"))):
        settings = {"preset": "mini", **settings}  # which was the default on any data
    for keys in (("data", "stage_dir"), ("site", "env"), ("site", "container", "mounts")):
        settings = _with_dollars_doubled(settings, *keys)
    return settings


def upgrade_launch(launch: Document) -> Document:
    added = _with_dollars_doubled(launch, "settings", "data.stage_dir")
    if "trial_because" in launch:
        added |= _deviations(launch["trial_because"])
    if isinstance(instances := launch.get("instances"), list):
        added["instances"] = [entry | _stop_reason(entry) if isinstance(entry, dict) else entry for entry in instances]
    return added
