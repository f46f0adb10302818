"""A rank's probes run in a process of their own, so that a hung driver, mount or MPI costs only that process."""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import sys
from typing import Any

from mlhpc.diagnose.doctor.links import LONGEST, Message
from mlhpc.utils import process as processes

_MARK = b"\0answer "  # libraries print to the same pipe
_FAREWELL_SECONDS = 10
_MODULES = {"node": "node_probes", "torch": "torch_probes"}


class Prober:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def ask(self, probe: str, arguments: Message, seconds: float) -> Message:
        """Return the answer of a probe such as `node.facts`, or `{"error": why}`."""
        try:
            return await asyncio.wait_for(self._ask(probe, arguments), seconds)
        except asyncio.TimeoutError:
            problem = f"no answer within {seconds:g} s"
        except (OSError, ValueError) as error:
            problem = str(error)
        await self._kill()
        return {"error": problem}

    async def _ask(self, probe: str, arguments: Message) -> Message:
        pipe = asyncio.subprocess.PIPE
        self._process = process = self._process or await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            limit=LONGEST,
            close_fds=False,  # MPI reaches its launcher through an inherited descriptor
            preexec_fn=processes.on_parent_death(signal.SIGKILL),
        )
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps([probe, arguments]).encode() + b"\n")
        said = ""
        while line := await process.stdout.readline():
            if _MARK in line:
                return json.loads(line.partition(_MARK)[2])
            said = " ".join(line.decode(errors="replace").strip("-\n ").split())[:200] or said
        raise OSError(f"the probe {processes.ending(await process.wait())}{f': {said}' if said else ''}")

    async def close(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._process.wait(), _FAREWELL_SECONDS)
        await self._kill()

    async def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(asyncio.TimeoutError):  # one that is stuck in the kernel cannot die
                await asyncio.wait_for(process.wait(), 2)


def _answer(probe: str, arguments: Message) -> Any:
    module, _, name = probe.partition(".")
    try:
        return importlib.import_module(f"mlhpc.diagnose.doctor.{_MODULES[module]}").PROBES[name](**arguments)
    except Exception as error:
        words = error.strerror if isinstance(error, OSError) else None
        return {"error": words or str(error).strip().partition("\n")[0][:300] or type(error).__name__}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for request in sys.stdin:
        sys.stdout.buffer.write(_MARK + json.dumps(_answer(*json.loads(request))).encode() + b"\n")
        sys.stdout.buffer.flush()
    # MPICH 5 takes leave of its launcher in an exit handler. Without that, mpiexec kills the other ranks.
    if "mpi4py.MPI" not in sys.modules:
        os._exit(0)
