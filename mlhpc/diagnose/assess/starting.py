"""Starting the experiments' ranks as a launch starts a run's, and seeing them to their end."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mlhpc.core.config import loader
from mlhpc.diagnose.assess import measurements
from mlhpc.diagnose.assess.measurements import Measurements
from mlhpc.errors import InputError, RunError
from mlhpc.formats import notes
from mlhpc.formats.control import STOP_SECONDS, Orders, RunFiles, control_folder
from mlhpc.formats.launch_record import Instance
from mlhpc.formats.run_folder import CONFIG_FILE
from mlhpc.launch.backends import commands, starters
from mlhpc.launch.config import resources
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes import plan as planning
from mlhpc.launch.modes import preflight
from mlhpc.launch.supervisor import outcome
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.launch.supervisor.monitor import Watch
from mlhpc.utils import files, process

Say = Callable[[str], None]
OUTPUT = "output.txt"
_NAME, _POLL_SECONDS = "assess", 0.2


def plan(request: Request, for_script: bool, say: Say) -> tuple[Request, Machine, Layout]:
    """Without `launch.ranks`, the run fills the nodes at hand. Refuses what is known to fail."""
    if len(request.launch.ranks) > 1:
        raise InputError(f"an assessment is of one size; give launch.ranks one of {request.launch.ranks}")
    request = request.with_values(launch={"spare_nodes": 0, "requeues": 0})  # a launch's settings may hold them
    machine = resources.find(request, for_script)
    if "ranks" not in request.values.get("launch", {}):
        nodes = min(machine.nodes or 2, 2) if for_script and not request.site.nodes else machine.nodes or 1
        ranks = (request.launch.nodes_per_run or nodes) * (request.site.ranks_per_node or machine.gpus or 1)
        request = request.with_values(launch={"ranks": [ranks], "nodes_per_run": request.launch.nodes_per_run or nodes})
    layout = resources.lay_out(request, machine)
    planning.check_site(request, machine, layout, say)
    preflight.runnable(request, machine, layout, lambda warning: say(f"warning: {warning}"), preflight.Surveys())
    return request, machine, layout


def _orders(request: Request, machine: Machine, layout: Layout, starter: starters.Starter, scratch: Path) -> Orders:
    site, settings, name = request.site, request.settings, request.description.name
    file = control_folder(scratch, _NAME) / CONFIG_FILE
    file.parent.mkdir(parents=True)
    files.write_text(file, loader.dump(name, settings))
    # A keeper would lower this variable to the rank's share, and so hide what it does to `mlhpc train`.
    threads = {**os.environ, **site.env}.get("OMP_NUM_THREADS")
    probe = [commands.python(site), "-m", "mlhpc.diagnose.assess.probe", name, site.kind, str(file)]
    return Orders(
        out=str(scratch),
        supervisor=_NAME,
        command=[*(["env", f"OMP_NUM_THREADS={threads}"] if threads else []), *site.wrapper, *probe],
        env=site.env,
        layout=vars(layout),
        hosts=list(machine.hosts),
        names_ranks=starter.names_ranks,
        shares_gpus=starter.shares_gpus,
        pins=starter.pins,
        poll_seconds=_POLL_SECONDS,
        pulse_seconds=min(settings.timeout.silence / 4, 5),
        lease_seconds=10 * settings.timeout.silence,
        untimed_seconds=0,
        stop_seconds=STOP_SECONDS,
        words={},
        homes={},
    )


def _supervise(request: Request, starter: starters.Starter, orders: Orders, run: RunFiles, stop: Stop) -> Watch:
    seed = 1 if request.settings.seed is None else request.settings.seed
    instance, now = Instance(0, seed, _NAME, hosts=starter.hosts_of(0)), 0.0
    with contextlib.closing(starter):
        handle = starter.start(orders, run, 0, seed, 0)
        watch = Watch(instance, 0, run, handle, started=time.monotonic(), heard=now, moved=now, overlaps=False)
        try:
            while not watch.is_over(now):
                notes.write(orders.notice, {"gates": {}, "stop": bool(stop.cause), "time": time.time()})
                watch.listen(now)
                if verdict := stop.cause or watch.overdue(now, request.settings.timeout):
                    watch.end_by(now, verdict)
                time.sleep(_POLL_SECONDS)
                now += _POLL_SECONDS  # so that time spent suspended does not count
        finally:
            watch.handle.abandon()
    return watch


def measure(request: Request, machine: Machine, layout: Layout, say: Say) -> Measurements:
    """Of what the ranks write, only their output stays, where there is any."""
    starter = starters.choose(request, machine, layout)
    starter.slots = 1  # no spares
    request.out.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".experiments-", dir=request.out))
    run = RunFiles(scratch, 0)
    said = scratch / commands.STEP_OUTPUT if request.site.single_step else run.output
    say(f"experiments on {request.description.name} with {layout.ranks} rank(s) on {layout.width} node(s)")
    try:
        orders = _orders(request, machine, layout, starter, scratch)
        orders.write()
        run.create()
        with Stop().listening() as stop:
            watch = _supervise(request, starter, orders, run, stop)
        if stop.interrupts:
            raise KeyboardInterrupt
        found = run.folder / measurements.FILE
        if process.comes_true(lambda: found in run.folder.iterdir(), 60 * (watch.handle.status() == 0)):
            return measurements.read(found)
        (ours, last), fault = outcome.last_words(run.output), notes.read(run.fault)
        if ours and InputError.exit_status in (notes.read(run.done).get("status"), watch.handle.status()):
            raise InputError(ours)
        ending = fault.get("text", f"their launcher {process.ending(watch.handle.status() or 0)}")
        last = last or outcome.last_words(said)[1]
        cause = watch.verdict or (ours if not fault.get("killed") else None)
        raise RunError(f"the experiments failed: {cause or ending + (f'; its last output: {last}' if last else '')}")
    finally:
        with contextlib.suppress(OSError):
            if run.output.stat().st_size:
                run.output.replace(request.out / OUTPUT)
        shutil.rmtree(scratch, ignore_errors=True)
