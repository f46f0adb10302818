"""Runs `cache.command` so that it ends with the run, however that ends."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable

from mlhpc.errors import InputError, RunError
from mlhpc.formats.redaction import without_values_of
from mlhpc.utils.process import ended_within, ending

_TICK_SECONDS = 0.25
# The subshell waits for a line from this process. If the pipe closes without one, it ends the whole process group:
# first with SIGTERM, which sudo passes on.
_GUARDED = """
exec 3<&0 </dev/null
(read -r done <&3 || { trap '' TERM; kill -s TERM 0; sleep 1; kill -s KILL 0; }) &
exec /bin/sh -c "$0" 3<&-
"""


def run(command: str, seconds: float, stopping: Callable[[], bool]) -> bool:
    """Run the site's shell command. Return False if the run was asked to stop first."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            preexec_fn=os.setpgrp,
        )
        assert process.stdin is not None
        with process.stdin as lifeline:
            ticks = 0  # so that a suspended job counts no time
            while not ended_within(process, _TICK_SECONDS):
                ticks += 1
                if stopping():
                    return False
                if ticks * _TICK_SECONDS >= seconds:
                    raise RunError(f"cache.command did not end in {seconds:g} s (most of timeout.stall)")
            with contextlib.suppress(BrokenPipeError):  # the command has ended its own group
                lifeline.write(b"\n")
        if process.returncode:
            errors.seek(0)
            said = without_values_of(command, errors.read().decode(errors="replace").strip())
            raise InputError(f"cache.command {ending(process.returncode)}: {said or 'it gave no reason'}")
    return True
