"""A launch that one supervisor carries out on the nodes at hand, from the health check to the last run."""

import dataclasses
import functools
import time
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

from mlhpc.core.config import loader
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import JobSpec, control_folder, notice_file, run_files
from mlhpc.formats.launch_record import SETTINGS_FILE, Instance
from mlhpc.formats.run_folder import CONFIG_FILE
from mlhpc.launch import backends
from mlhpc.launch.backends import batch
from mlhpc.launch.backends.base import Backend, lease_seconds
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes import system
from mlhpc.launch.modes.base import Mode
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor import campaign, health, recovery
from mlhpc.launch.supervisor.loop import Stop, Supervisor
from mlhpc.utils import files

Entered = list[tuple[Instance, Request]]  # runs that are in a launch record already, each with what it is to run
Shorten = Callable[[Plan, Path], Plan]  # cuts a plan down to a rehearsal in that folder


class _Stopped(Exception):
    """A signal has come before the first run."""


class Stage(Mode):
    train_flags: tuple[str, ...] = ()  # of `mlhpc train`, for every rank

    @abstractmethod
    def parts(self) -> list[Plan]:
        """Return a plan for each folder that has a launch record of its own."""

    @abstractmethod
    def first_seed(self, index: int) -> int | None:
        """Return the seed of the first run, which has this index, or None if it will be a fresh one."""

    @abstractmethod
    def is_unfinished(self) -> bool:
        """Tell whether runs are left to make or to resume."""

    @abstractmethod
    def shortened(self, out: Path, shorten: Shorten) -> "Stage":
        """Return the same launch as a rehearsal in `out`."""

    @abstractmethod
    def _claim(self) -> None:
        """Make the launch's folders and records, or join those that exist."""

    @abstractmethod
    def _enlist(self, supervisor: str) -> tuple[Entered, int]:
        """Record this supervisor's runs. Return them, and how many more it will add as it goes."""

    def stages(self) -> list["Stage"]:
        return [self]

    def homes(self) -> list[Path]:
        return [part.request.out for part in self.parts()]

    def _job_spec(self, name: str, backend: Backend, entered: Entered) -> JobSpec:
        out, benchmark = self.request.out, self.request.description.name
        configs = {}
        for part in self.parts():
            home = part.request.out
            file = control_folder(out, name) / (CONFIG_FILE if home == out else f"{home.name}-{CONFIG_FILE}")
            files.write_text(file, loader.dump(benchmark, part.request.settings))
            configs[home] = ["--config", str(file)]
        command = backend.rank_command("mlhpc", "train", benchmark, *self.train_flags, *configs.pop(out, []))
        spec = backend.job_spec(out, name, command)
        for run, own in entered:
            spec.folders[str(run.index)] = str(run_files(own.out, run.index).folder)
            spec.words[str(run.index)] = words = list(configs.get(own.out, []))
            if run.run_start is not None:
                words.append("resume=true")
        return spec

    def _healthy_nodes(self, name: str, stop: Stop) -> Machine:
        """Return the machine without the nodes that fail the health check."""
        request, machine, needed = self.request, self.overall.machine, self.overall.layout.nodes

        def tick() -> None:
            notes.write(notice_file(request.out, name), {"time": time.time()})
            if stop.cause:
                raise _Stopped

        hosts = machine.hosts[: (machine.nodes or 0) + request.launch.spare_nodes]
        self.say(f"checking the health of {len(hosts)} nodes, of which the runs need {needed}")
        backend, folder = backends.choose(request, machine, self.overall.layout), request.out / "doctor" / name
        found = health.check(hosts, needed, health.Doctors.for_health_check(backend, folder, tick), self.say)
        for home in self.homes():
            with launch_record.editing(home) as record:
                record.doctor = found.document()
        if len(found.good) < needed:
            raise InputError(
                f"only {len(found.good)} of {len(hosts)} nodes are good, and the runs need {needed}; keep "
                f"{','.join(found.excluded)} out (site.exclude), or raise launch.spare_nodes. "
                + "; ".join(f"{host}: {why}" for host, why in list(found.excluded.items())[:8])
            )
        if found.last.answer is None:
            raise InputError(
                f"{found.last.failure}, and no single one of {','.join(found.good)} is to blame; see {folder}, or do "
                "without the health check with launch.spare_nodes=0"
            )
        for text in found.failed_checks:
            self.say(f"warning: the health check blames no node for this: {text}")
        # A throughput's system is the nodes that it has used. Elsewhere an idle spare may yet replace one.
        good = found.good[:needed] if request.metric == THROUGHPUT else found.good
        return dataclasses.replace(machine, nodes=len(good), hosts=tuple(good))

    def keep_settings(self) -> None:
        """Write `launch.yaml` unless it exists. One from the login node also has the account, partition and modules."""
        for part in self.parts():
            if not (file := part.request.out / SETTINGS_FILE).exists():
                file.parent.mkdir(exist_ok=True)
                values = {key: value for key, value in part.request.values.items() if key != "out"}
                files.write_text(file, batch.settings_text(self.request.description.name, values))

    def _sign_in(self) -> str:
        """Register this supervisor in the folders, unless another launch is using them, and return its name."""
        with campaign.exclusively(self.request):
            self._claim()
            name = campaign.sign_in(self.request.out, self.homes(), self.overall.runs, lease_seconds(self.request))
        self.say(f"{self.summary()}; writing to {self.request.out}")
        return name

    def _record_start(self, backend: Backend, spec: JobSpec) -> None:
        start = {"launcher": backend.command(spec.path, 0, 1, 0), "rank": spec.command}
        for home in self.homes():
            with launch_record.editing(home) as record:
                record.start = {**start, "ranks_per_node": self.overall.layout.ranks_per_node}

    def supervise(self, stop: Stop) -> None:
        """Make the runs, and record their outcomes."""
        name = self._sign_in()
        request, machine, refusal = self.request, self.overall.machine, None
        try:
            self.keep_settings()
            for home in self.homes():
                recovery.recover(home)
            if request.launch.spare_nodes and self.overall.runs:
                machine = self._healthy_nodes(name, stop)
            backend = backends.choose(request, machine, self.overall.layout)
            entered, count = self._enlist(name)
            spec = self._job_spec(name, backend, entered)
            spec.write()
            self._record_start(backend, spec)
            enrol = functools.partial(campaign.enrol, request, name)
            Supervisor(backend, spec, enrol, self.say).run(count, stop, [run for run, _ in entered])
        except _Stopped:
            self.say(f"{stop.cause} before its first run")
        except InputError as error:
            refusal = str(error)
            raise
        finally:
            for home in self.homes():
                campaign.sign_out(home, name, stop.cause, refusal)
        own = system.of_this_node(machine)
        for home in self.homes():
            recovery.recover(home)
            with launch_record.editing(home) as record:
                record.system = system.as_run(record, home, own)
