"""What every way of starting ranks has in common. Runs never share a launcher that the failure of one could end."""

import contextlib
import json
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlhpc.cluster import rank_env
from mlhpc.core.distributed import barrier
from mlhpc.formats.control import SITE_VARIABLE, JobSpec, RunFiles
from mlhpc.launch.backends import container, requeue
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.rules import INIT_MINUTES
from mlhpc.utils import process, variables

_SPARE_MINUTES = 2  # an instance leaves the start barrier this long before its initialisation would break the rules
# With these, a rank would think that it belongs to the launcher that started the supervisor.
_OUTER_RANKS = rank_env.RANK_VARIABLES | {"MLHPC_RUN", barrier.TICKET_VARIABLE, "PMI_FD"}


class Handle(ABC):
    """A run that has been started."""

    @abstractmethod
    def status(self) -> int | None:
        """Return the launcher's exit status, once it has one. It does not tell whether the run succeeded."""

    @abstractmethod
    def end(self) -> None:
        """Ask the launcher to end the run now."""

    @abstractmethod
    def abandon(self) -> None:
        """Kill a launcher that has not ended the run when asked."""


class Processes(Handle):
    """Child processes that run one command, each in one of the `environments`."""

    def __init__(
        self, words: Sequence[str], environments: Sequence[Mapping[str, str]], output: Path, errors: Path | None = None
    ) -> None:
        self._program, self._children = os.path.basename(words[0]), list[subprocess.Popen[bytes]]()
        with output.open("ab") as stream, errors.open("ab") if errors else contextlib.nullcontext(stream) as apart:
            try:
                for environment in environments:
                    # With a new session, Ctrl-C reaches only the supervisor, which stops the runs cleanly.
                    child = subprocess.Popen(
                        words,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=stream,
                        stderr=apart,
                        start_new_session=True,
                        preexec_fn=process.on_parent_death(signal.SIGTERM),
                    )
                    self._children.append(child)
            except OSError:
                self.abandon()
                raise

    def status(self) -> int | None:
        statuses = [child.poll() for child in self._children]
        return None if None in statuses else next(filter(None, statuses), 0)

    def end(self) -> None:
        for child in self._children:
            child.terminate()
            child.send_signal(signal.SIGCONT)

    def abandon(self) -> None:
        for child in self._children:
            if child.poll() is None:
                if self._program != "srun":  # srun's own child must live on to cancel the step
                    process.kill_descendants(child.pid)
                child.kill()


class Backend(ABC):
    """Starts ranks on a site's nodes. Launches, the doctor, the health check and the assessment all use it."""

    starts_per_second = 20.0  # each start is a request to Slurm's controller, or a login to every node of a run
    names_ranks, shares_gpus = False, True  # what the agents must do for the launcher; see JobSpec
    asks_slurm = False  # to find the lost hosts
    overlaps = False  # Slurm does not divide the nodes among new runs, so their agents do

    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        self.request, self.layout, self.hosts = request, layout, list(machine.hosts)[: machine.nodes]
        self.slots = len(self.hosts) // layout.width * layout.lanes  # those on spare nodes included

    @abstractmethod
    def launcher(self, hosts: Sequence[str], tasks_per_node: int, name: str) -> list[str]:
        """Return the launcher's command line that starts a program `tasks_per_node` times on each host."""

    @property
    def pins(self) -> bool:
        cpu_bind = self.request.site.cpu_bind
        return cpu_bind == "cores" if cpu_bind else not self.layout.on_gpus

    @property
    def python(self) -> str:
        return container.python(self.request.site)

    def site_variables(self) -> dict[str, str]:
        """Return what `site.env` adds to the launcher's environment. Values with `$NAME` are set on the node."""
        env = self.request.site.env
        fixed = {name: variables.expand(text, {}) for name, text in env.items() if not variables.names(text)}
        return fixed | {SITE_VARIABLE: json.dumps(env)} if env else {}

    def environment(self) -> dict[str, str]:
        """Return the launcher's environment."""
        return {name: value for name, value in os.environ.items() if name not in _OUTER_RANKS} | self.site_variables()

    def hosts_of(self, slot: int) -> list[str]:
        return self.hosts[self.layout.nodes_of(slot)]

    def rank_command(self, module: str, *arguments: str) -> list[str]:
        return [*self.request.site.wrapper, self.python, "-m", module, *arguments]

    def job_spec(self, out: Path, supervisor: str, command: Sequence[str]) -> JobSpec:
        settings = self.request.settings
        return JobSpec(
            out=str(out),
            supervisor=supervisor,
            command=list(command),
            env=self.request.site.env,
            layout=vars(self.layout),
            hosts=self.hosts,
            names_ranks=self.names_ranks,
            shares_gpus=self.shares_gpus,
            pins=self.pins,
            poll_seconds=min(max(0.2, self.layout.slots / 500), 5),  # some thousand small reads a second in all
            heartbeat_seconds=min(settings.timeout.silence / 4, 5),
            lease_seconds=lease_seconds(self.request),
            untimed_seconds=60 * (INIT_MINUTES[settings.submission.division] - _SPARE_MINUTES),
            stop_seconds=requeue.stop_seconds(self.request),
        )

    def _agent(self, *arguments: object) -> list[str]:
        agent = [self.python, "-m", "mlhpc.launch.supervisor.agent"]
        return [*container.prefix(self.request), *agent, *map(str, arguments)]

    def command(self, spec_file: Path, index: int, seed: int, slot: int) -> list[str]:
        """Return the command that starts the agents of one run."""
        launcher = self.launcher(self.hosts_of(slot), self.layout.depth, f"run-{index}")
        return [*launcher, *self._agent(spec_file, index, seed, slot)]

    def start(self, spec: JobSpec, index: int, seed: int, slot: int) -> Handle:
        """Start a run in a slot. Each of its ranks runs under an agent."""
        return Processes(self.command(spec.path, index, seed, slot), [self.environment()], spec.files(index).output)

    def launcher_output(self, spec: JobSpec, run: RunFiles) -> Path:
        """Return the file that has the launcher's own messages about a run."""
        return run.output

    def _task_launcher(self, hosts: Sequence[str], bound: bool) -> list[str]:
        return self.launcher(hosts, self.layout.depth if bound else 1, "doctor")

    def start_tasks(self, command: Sequence[str], hosts: Sequence[str], bound: bool, output: Path) -> Handle:
        """Start a program without agents, so that it survives the loss of a task. Errors go to `output`.txt.

        If `bound`, each host gets the tasks and the binding of a run. Otherwise it gets one task that sees all of it.
        """
        site = self.request.site
        words = [*self._task_launcher(hosts, bound), *container.prefix(self.request)]
        if site.env or site.wrapper:
            words += [self.python, "-m", container.ON_NODE, "task", str(self.layout.depth if bound else 1)]
        words += command
        return Processes(words, [self.environment()], output, errors=output.with_suffix(".txt"))

    def lost_hosts(self) -> set[str]:
        return set()

    def close(self) -> None:  # noqa: B027
        """End whatever the backend has kept running between runs."""


def lease_seconds(request: Request) -> float:
    """Return how long a supervisor may be silent before it counts as lost."""
    return 2 * request.settings.timeout.silence + 10
