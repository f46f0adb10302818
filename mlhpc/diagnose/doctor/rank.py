"""The doctor as one process, alone or under a launcher, from its start to its exit status."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from mlhpc.cluster import slurm
from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor import report
from mlhpc.diagnose.doctor.examination import Examination
from mlhpc.diagnose.doctor.links import Lost, Message, RankLinks
from mlhpc.diagnose.doctor.options import DoctorOptions
from mlhpc.diagnose.doctor.rendezvous import FIRST, SUBSTITUTE, DoctorRendezvous
from mlhpc.errors import RunError

Announce = Callable[[Message], None]


def _end_frozen_ranks(place: Placement) -> None:
    """End frozen ranks, for which srun and MPICH's mpiexec would wait for ever. Other launchers end them."""
    if place.launcher in ("srun", "MPICH"):
        time.sleep(1)  # for the launcher to pass on what was printed
    if place.launcher == "srun" and "SLURM_JOB_ID" in os.environ:
        slurm.kill_step(os.environ["SLURM_JOB_ID"], os.environ["SLURM_STEP_ID"])
    elif place.launcher == "MPICH":
        with contextlib.suppress(KeyError, ValueError, OSError):
            os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")


class _Rank:
    def __init__(self, options: DoctorOptions, place: Placement, announce: Announce) -> None:
        self._options, self._place, self._announce = options, place, announce
        self._rendezvous = DoctorRendezvous(options, place)
        self._reported = False
        self.others_frozen = False

    async def _lead(self, peers: RankLinks) -> bool:
        findings = await Examination(self._options, self._place, peers).run()
        await self._rendezvous.read_unreachable(peers)
        if 2 * len(peers.unreachable) > peers.size:
            # It is this rank that is cut off, and one of the others is taking over. An early exit could end them.
            await asyncio.sleep(2 * self._options.patience)
            raise RunError(f"most ranks cannot reach rank {self._place.rank}; check the network of its node")
        document = report.conclude(self._options, self._place, peers, findings)
        self._announce(document)
        self._reported = True
        peers.dismiss(document["ok"])
        await asyncio.sleep(0.05)  # for the verdict to leave
        self.others_frozen = bool(peers.absent) or any(lost.frozen for lost in peers.lost.values())
        return bool(document["ok"])

    async def _take_part(self) -> bool:
        rendezvous, place = self._rendezvous, self._place
        if place.rank == 0:
            return await self._lead(await rendezvous.lead(FIRST))
        try:
            return await rendezvous.follow((SUBSTITUTE, FIRST))
        except Lost as lost:
            trouble = lost
        deadline = time.monotonic() + self._options.patience
        if await rendezvous.claim():
            peers = await rendezvous.lead(SUBSTITUTE)
            if 2 * len(peers.links) > place.size:  # or two halves of a job could each blame the other
                return await self._lead(peers)
        else:
            with contextlib.suppress(Lost):
                return await rendezvous.follow((SUBSTITUTE,))
        # Rank 0 may be at work without this one, and a launcher may end all ranks at the first that fails.
        await asyncio.sleep(deadline - time.monotonic())
        self.others_frozen = rendezvous.saw_leader
        raise RunError(
            f"rank 0 {trouble}, as seen from rank {place.rank}; leave its node out, "
            "or give the doctor out=FOLDER, one that all nodes share"
        )

    async def run(self) -> bool:
        try:
            return await self._take_part()
        finally:
            await self._rendezvous.close(sweep=self._reported)


def take_part(options: DoctorOptions, place: Placement, announce: Announce, complain: Callable[[str], None]) -> int:
    """Run one rank of the doctor, and return the exit status that all ranks share. One rank prints the report."""
    rank = _Rank(options, place, announce)
    try:
        status = 0 if asyncio.run(rank.run()) else 1
    except RunError as error:
        complain(str(error))
        status = error.exit_status
    if rank.others_frozen:
        _end_frozen_ranks(place)
    return status
