"""The doctor as one process, alone or under a launcher, from its start to its exit status."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from mlhpc.cluster import slurm
from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor import verdicts
from mlhpc.diagnose.doctor.examination import Examination
from mlhpc.diagnose.doctor.links import Lost, Message
from mlhpc.diagnose.doctor.meeting import FIRST, SUBSTITUTE, Meeting
from mlhpc.diagnose.doctor.panel import Panel
from mlhpc.diagnose.doctor.plan import Plan
from mlhpc.errors import RunError

Announce = Callable[[Message], None]


def _end_frozen_ranks(place: Placement) -> None:
    """srun and MPICH's mpiexec would wait for them for ever. The other launchers end all ranks when one fails."""
    if place.launcher in ("srun", "MPICH"):
        time.sleep(1)  # for the launcher to pass on what was printed
    if place.launcher == "srun" and "SLURM_JOB_ID" in os.environ:
        slurm.kill_step(os.environ["SLURM_JOB_ID"], os.environ["SLURM_STEP_ID"])
    elif place.launcher == "MPICH":
        with contextlib.suppress(KeyError, ValueError, OSError):
            os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")


class _Rank:
    def __init__(self, plan: Plan, place: Placement, announce: Announce) -> None:
        self._plan, self._place, self._announce = plan, place, announce
        self._meeting = Meeting(plan, place)
        self._reported = False
        self.others_frozen = False

    async def _lead(self, panel: Panel) -> bool:
        findings = await Examination(self._plan, self._place, panel).run()
        await self._meeting.read_excuses(panel)
        if 2 * len(panel.unreachable) > panel.size:
            # It is this rank that is cut off, and one of the others is taking over. An early exit could end them.
            await asyncio.sleep(2 * self._plan.patience)
            raise RunError(f"most ranks cannot reach rank {self._place.rank}; check the network of its node")
        document = verdicts.conclude(self._plan, self._place, panel, findings)
        self._announce(document)
        self._reported = True
        panel.dismiss(document["ok"])
        await asyncio.sleep(0.05 * (panel.size > 1))
        self.others_frozen = bool(panel.absent) or any(lost.frozen for lost in panel.lost.values())
        return bool(document["ok"])

    async def _take_part(self) -> bool:
        meeting, place = self._meeting, self._place
        if place.rank == 0:
            return await self._lead(await meeting.convene(FIRST))
        try:
            return await meeting.follow((SUBSTITUTE, FIRST))
        except Lost as lost:
            trouble = lost
        deadline = time.monotonic() + self._plan.patience
        if await meeting.claim():
            panel = await meeting.convene(SUBSTITUTE)
            if 2 * len(panel.links) > place.size:  # or two halves of a job could each blame the other
                return await self._lead(panel)
        else:
            with contextlib.suppress(Lost):
                return await meeting.follow((SUBSTITUTE,))
        # Rank 0 may be at work without this one, and a launcher may end all ranks at the first that fails.
        await asyncio.sleep(deadline - time.monotonic())
        self.others_frozen = meeting.saw_leader
        raise RunError(
            f"rank 0 {trouble}, as seen from rank {place.rank}; leave its node out, "
            "or give the doctor out=FOLDER, one that all nodes share"
        )

    async def run(self) -> bool:
        try:
            return await self._take_part()
        finally:
            await self._meeting.close(sweep=self._reported)


def take_part(plan: Plan, place: Placement, announce: Announce, complain: Callable[[str], None]) -> int:
    """Returns the exit status, which is the same on all ranks that answered. One of them announces the report."""
    rank = _Rank(plan, place, announce)
    try:
        status = 0 if asyncio.run(rank.run()) else 1
    except RunError as error:
        complain(str(error))
        status = error.exit_status
    if rank.others_frozen:
        _end_frozen_ranks(place)
    return status
