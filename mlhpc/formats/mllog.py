"""The one writer of MLLOG, through mlperf-logging."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from mlperf_logging.mllog.mllog import MLLogger

from mlhpc import __version__
from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Reason
from mlhpc.formats.usage import Usage
from mlhpc.rules import BenchmarkRules

# Our own records. The RCP checker picks lines by substring, so their text avoids the official keys.
RUN_RECORD = "mlhpc_run"  # format, version, official, reasons, deviations; and a plug-in's rules and base
RESUMED_RECORD = "mlhpc_resumed"  # {"epoch", "step"}; the log is then unofficial and has no valid time
USAGE_RECORD = "mlhpc_usage"  # {"format"} and the fields of `Usage`; follows run_stop
EFFECTIVE_BATCH_RECORD = "effective_batch_size"  # samples per optimiser update, over all ranks


class _Handler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # the default would let a full disk cut the log short without a word


class RunLog:
    """Writes records to a stream. With none, as on every rank but the first, it writes nothing."""

    def __init__(self, stream: TextIO | None) -> None:
        self._logger = None
        if stream is not None:
            sink = logging.Logger("mlhpc.mllog", logging.INFO)
            sink.addHandler(_Handler(stream))
            # Records name their caller relative to this folder, so no path of the user's gets into a submission.
            root = re.escape(str(Path(__file__).resolve().parents[2]))
            self._logger = MLLogger(logger=sink, default_stack_offset=3, root_dir=root)

    def _write(self, kind: str, key: str, value: Any, time_ms: int | None, metadata: dict[str, Any]) -> None:
        if self._logger is not None:
            json.dumps([value, metadata])  # the library drops a value that it cannot encode, and carries on
            getattr(self._logger, kind)(key=key, value=value, metadata=metadata, time_ms=time_ms)

    def start(self, key: str, *, time_ms: int | None = None, **metadata: Any) -> None:
        self._write("start", key, None, time_ms, metadata)

    def end(self, key: str, *, time_ms: int | None = None, **metadata: Any) -> None:
        self._write("end", key, None, time_ms, metadata)

    def event(self, key: str, value: Any, *, time_ms: int | None = None, **metadata: Any) -> None:
        self._write("event", key, value, time_ms, metadata)

    def events(self, records: Mapping[str, Any], **metadata: Any) -> None:
        for key, value in records.items():
            self._write("event", key, value, None, metadata)

    def eligibility(
        self, deviations: Sequence[Reason], plug_in: BenchmarkRules | None = None, base: str | None = None
    ) -> None:
        """Say whether the run is official, and why not. With its rules, a plug-in's log can be scored anywhere."""
        value = versions.RUN_RECORD.stamped({"version": __version__, "official": not deviations})
        value |= {"reasons": reasons.texts(deviations), "deviations": reasons.documents(deviations)}
        if plug_in is not None:
            value["rules"] = {"target": dataclasses.asdict(plug_in.target), "runs": plug_in.runs}
        if base is not None:
            value["base"] = base
        self._write("event", RUN_RECORD, value, None, {})

    def usage(self, usage: Usage) -> None:
        self._write("event", USAGE_RECORD, versions.USAGE_RECORD.stamped(usage.document()), None, {})
