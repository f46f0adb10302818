"""Starting runs inside a Slurm allocation: a job step for each, or a single step for all."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError
from mlhpc.formats import notes
from mlhpc.formats.control import STOP_SECONDS, JobSpec, RunFiles
from mlhpc.launch.backends import container
from mlhpc.launch.backends.base import Backend, Handle, Processes
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Site
from mlhpc.utils import process

_STRAGGLER_SECONDS = 10  # after one task of a health check has ended, for the others to do so
# srun reads these variables as options, but they describe the whole job.
_JOB_SHAPE = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|CPUS_PER_\w+|GPUS(_PER_\w+)?|GRES|TRES_PER_\w+|MEM_PER_\w+|DISTRIBUTION|OVERLAP|WHOLE"
    r"|HOSTFILE|CPU_BIND_(LIST|TYPE|VERBOSE))|SRUN_CPUS_PER_TASK"
)


def gpu_options(site: Site, count: int, shared: bool = False) -> dict[str, str | int]:
    """Return the option that asks for this many GPUs on each node. If they are `shared`, every task must see all."""
    if site.gpu_request == "none":
        return {}
    if site.gpu_request == "gres":
        return {"gres": f"gpu:{count}" if count else "none"}
    if not count:
        return {}
    return {"gpus-per-task": 1} if site.gpu_request == "gpus-per-task" and not shared else {"gpus-per-node": count}


class SlurmBackend(Backend):
    shares_gpus, pins, asks_slurm = False, False, True

    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        super().__init__(request, machine, layout)
        if shutil.which("srun") is None:
            raise InputError("site=slurm needs srun, which is not on the PATH")
        if request.site.gpu_request == "none" and not request.site.single_step:
            self.shares_gpus = True
            # A step that asks for no GPUs takes all that its job has, and would keep the node's other runs waiting.
            self.overlaps = layout.lanes > 1 and slurm.job_gpus() > 0
        # A launch from `srun --pty bash` is in a step that holds the CPUs and GPUs of its runs.
        self._in_step = slurm.is_in_step()
        self.overlaps |= self._in_step and not request.site.single_step

    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in super().environment().items() if not _JOB_SHAPE.fullmatch(name)}
        if "SLURM_STEP_ID" in kept:  # then this is the mask of the step that the supervisor is in
            kept.pop("SLURM_CPU_BIND", None)
        return kept | self.site_variables()

    def _srun(self, hosts: Sequence[str], tasks_per_node: int, name: str, overlap: bool) -> list[str]:
        """Return an srun for exactly these CPUs and GPUs and no memory, so that steps on a node can run at once.

        With `overlap` the step sees all that the launch uses of its nodes, for the agents to divide.
        """
        site, layout = self.request.site, self.layout
        gpus = layout.tasks_per_node if overlap else tasks_per_node
        options = {
            "job-name": name,
            "nodes": len(hosts),
            "nodelist": ",".join(hosts),
            "ntasks": len(hosts) * tasks_per_node,
            "ntasks-per-node": tasks_per_node,
            "distribution": "block",
            "cpus-per-task": layout.cpus_per_rank,
            **gpu_options(site, gpus if layout.on_gpus else 0, shared=overlap or self.shares_gpus),
            "mem": 0,
            "wait": 0,
            "export": "ALL",
            "mpi": site.mpi,
            "cpu-bind": site.cpu_bind,
            "gpu-bind": site.gpu_bind,
        }
        if overlap:
            options |= {"cpus-per-task": None, "cpu-bind": "none", "gpu-bind": None}
        words = ["srun", "--overlap" if overlap else "--exact"]
        if self._in_step and not overlap:
            words.append("--overlap")
        words += [f"--{option}={value}" for option, value in options.items() if value is not None]
        return [*words, *container.srun_options(self.request), *site.srun_args]

    def launcher(self, hosts: Sequence[str], tasks_per_node: int, name: str) -> list[str]:
        return [*self._srun(hosts, tasks_per_node, name, self.overlaps), "--kill-on-bad-exit=1"]

    def command(self, spec_file: Path, index: int, seed: int, slot: int) -> list[str]:
        words = super().command(spec_file, index, seed, slot)
        return [*words, "1"] if self.overlaps else words

    def _task_launcher(self, hosts: Sequence[str], bound: bool) -> list[str]:
        if bound:
            words = self._srun(hosts, self.layout.depth, "doctor", overlap=False)
            words.append(f"--immediate={round(self.request.settings.timeout.start)}")
        else:  # it overlaps, so that a task which cannot be ended holds nothing that the runs need
            words = [*self._srun(hosts, 1, "doctor", overlap=True), f"--wait={_STRAGGLER_SECONDS}"]
        return [*words, "--kill-on-bad-exit=0", "--no-kill"]

    def lost_hosts(self) -> set[str]:
        lost = set(self.hosts) - set(slurm.job_hosts(slurm.job_id() or "") or self.hosts)
        # Slurm never frees the CPUs of the steps that were running as the job lost a node.
        self.overlaps |= bool(lost) and not self.request.site.single_step
        return lost


class _RunInStep(Handle):
    """A run in one slot of the single step."""

    def __init__(self, step: Handle, note: Path, run: RunFiles) -> None:
        self._step, self._note, self._run = step, note, run

    def status(self) -> int | None:
        status = notes.read(self._run.done).get("status", self._step.status())
        if status is not None:
            self.end()  # for the ranks other than the first
        return status

    def end(self) -> None:
        notes.write(self._note, {"index": None})

    abandon = end


class SingleStepBackend(SlurmBackend):
    """One step holds an agent for every rank of every slot. The agents take run after run from their slot's note."""

    starts_per_second = 200.0
    names_ranks = shares_gpus = True
    _step: Handle | None = None
    _notes: Sequence[Path] = ()

    def command(self, spec_file: Path, index: int, seed: int, slot: int) -> list[str]:
        hosts = self.hosts[: self.slots // self.layout.lanes * self.layout.width]
        srun = self._srun(hosts, self.layout.tasks_per_node, "runs", overlap=False)
        return [*srun, "--kill-on-bad-exit=0", "--no-kill", *self._agent(spec_file)]

    def launcher_output(self, spec: JobSpec, run: RunFiles) -> Path:
        return Path(spec.out, "step.out")

    def start(self, spec: JobSpec, index: int, seed: int, slot: int) -> Handle:
        run = spec.files(index)
        if self._step is None:
            self._notes = [spec.slot_note(each) for each in range(self.slots)]
            for note in self._notes:
                note.touch()
            words = self.command(spec.path, index, seed, slot)
            self._step = Processes(words, [self.environment()], self.launcher_output(spec, run))
        if not notes.write(self._notes[slot], {"index": index, "seed": seed}):
            raise OSError(f"cannot write {self._notes[slot]}")
        return _RunInStep(self._step, self._notes[slot], run)

    def close(self) -> None:
        if (step := self._step) is not None:
            for note in self._notes:
                notes.write(note, {"index": None, "leave": True})
            for action in (step.end, step.abandon):
                if not process.comes_true(lambda: step.status() is not None, STOP_SECONDS / 4):
                    action()
