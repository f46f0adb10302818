"""Refusing, before anything is spent, what is known to fail."""

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import NamedTuple

from mlhpc import rules
from mlhpc.core.config import initial_checkpoint
from mlhpc.core.config.settings import GPU_BACKENDS, UNSPECIFIED, Batching, plan_batches
from mlhpc.core.data.cache import flushing
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.source import probed_indices
from mlhpc.core.training import eligibility
from mlhpc.errors import InputError, MlhpcError, RunError
from mlhpc.formats.reasons import GENERATED, Deviation, Reason, texts
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT, Say
from mlhpc.submission import has_convergence_point
from mlhpc.utils import files
from mlhpc.utils.text import counted


class Survey(NamedTuple):
    """What is known of the data before a run has opened it."""

    deviations: list[Reason]
    validation: int | None  # samples


def _probe(request: Request, batching: Batching, answer: Connection) -> None:
    description = request.description
    try:
        data = open_data(description, request.settings.data)
        assert data.train is not None
        if data.train.count % batching.effective:
            with contextlib.suppress(ImportError):  # only the benchmark knows if that matters, and it needs torch
                description.benchmark().sampler.check(data.train.count, batching)
        deviations, cache = eligibility.data_deviations(description, data), request.settings.cache
        paths = [str(source.path(index)) for source in data.sources for index in probed_indices(source.count)]
        if cache.flush and (obstacle := flushing.known_obstacle(cache, paths)):
            deviations.append(Reason(Deviation.CACHE_NOT_FLUSHED, f"caches cannot be flushed: {obstacle}"))
        answer.send(Survey(deviations, data.validation.count))
    except MlhpcError as error:
        answer.send(error)
    except OSError as error:
        answer.send(InputError(f"cannot read the data: {error}"))


def _survey(request: Request, batching: Batching) -> Survey:
    """Open the data in a child process, which can be killed if it hangs and frees its memory when it ends."""
    data = request.settings.data
    if not data.given:
        return Survey([GENERATED], data.eval_samples or data.generate.validation)
    if not request.launch.check_data:
        return Survey([], data.eval_samples)
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_probe, args=(request, batching, theirs))
    process.start()
    theirs.close()
    patience = request.settings.timeout.stall
    try:
        found = ours.recv() if ours.poll(patience) else RunError(f"the data did not open in {patience:g} s")
    except EOFError:
        found = RunError("the process that opened the data died")
    finally:
        process.kill()
        process.join(5)
    if isinstance(found, MlhpcError):
        raise type(found)(f"{found} (if only the ranks can see the data, set launch.check_data=false)")
    return found


class Surveys:
    """Opens the data once for all the points of a grid that use it alike."""

    def __init__(self) -> None:
        self._known: dict[str, Survey] = {}

    def of(self, request: Request) -> Survey:
        batching = plan_batches(request.settings, request.ranks, request.description.batch_size)
        if (key := repr((request.settings.data, request.settings.cache, batching))) not in self._known:
            self._known[key] = _survey(request, batching)
        return self._known[key]


def _refuse_backend(request: Request) -> None:
    site, settings = request.site, request.settings
    if settings.backend == "mpi" and request.ranks > 1:
        if site.kind == "local" or site.single_step:
            remedy = "set site.single_step=false" if site.single_step else "use site=mpi"
            raise InputError(f"backend=mpi needs an MPI launcher for each run; {remedy}, or leave backend out")
        if site.kind == "slurm" and site.mpi == "none":
            raise InputError("backend=mpi needs site.mpi, such as pmix or pmi2; `srun --mpi=list` shows the choices")


def _check_shape(request: Request, machine: Machine, layout: Layout, warn: Say) -> None:
    settings = request.settings
    if (settings.device in GPU_BACKENDS or settings.backend in GPU_BACKENDS.values()) and not machine.gpus:
        key = f"device={settings.device}" if settings.device in GPU_BACKENDS else f"backend={settings.backend}"
        raise InputError(f"{key}, but no GPU is known in {machine.origin}; set site.gpus_per_node if there are some")
    if machine.cpus and layout.tasks_per_node > machine.cpus:
        warn(f"{layout.tasks_per_node} ranks share a node's {counted(machine.cpus, 'core')}, so times mean little")
    if request.metric == THROUGHPUT and layout.slots < request.count:
        warn(
            f"only {layout.slots} of {request.count} instances fit at once, so the rest initialise on the clock; "
            "more nodes or a higher site.ranks_per_node would hold more"
        )


def warn_of_idle_nodes(request: Request, machine: Machine, layout: Layout, warn: Say) -> None:
    site = request.site
    if site.kind == "slurm" and (machine.hosts or site.nodes) and (machine.nodes or 0) > layout.nodes:
        warn(f"the runs use only {layout.nodes} of {machine.nodes} nodes")


def runnable(request: Request, machine: Machine, layout: Layout, warn: Say, surveys: Surveys) -> list[Reason]:
    """Refuse a launch that cannot run, and return any reasons why its runs will be unofficial."""
    description, settings = request.description, request.settings
    files.check_writable(request.out, "out")
    _refuse_backend(request)
    batching = plan_batches(settings, request.ranks, description.batch_size, layout.on_gpus)
    for warning in settings.review(batching):
        warn(warning)
    _check_shape(request, machine, layout, warn)
    if settings.weights is not None and not settings.weights.is_file():
        raise InputError(f"weights {settings.weights} is not a file")
    checksum = initial_checkpoint.checksum(description, settings)
    return eligibility.settings_deviations(description, settings, checksum) + surveys.of(request).deviations


def review(request: Request, machine: Machine, layout: Layout, total: int | None, warn: Say) -> list[Reason]:
    """Return any reasons why the launch is only a trial. `total` is the result's final number of runs, if known."""
    description, settings = request.description, request.settings
    reasons = runnable(request, machine, layout, warn, Surveys())
    batching = plan_batches(settings, request.ranks, description.batch_size)
    closed, needed = settings.submission.division == "closed", description.rules.runs
    if description.name in rules.OFFICIAL and not has_convergence_point(
        description.name, batching.effective, settings.rules
    ):
        warn(f"no reference convergence point covers a global batch of {batching.effective}; a closed entry needs one")
    if closed and settings.seed is not None:
        warn("the closed division wants seeds from the clock or the system's entropy; leave seed out")

    if request.launch.requeues:
        reasons.append(Reason(Deviation.RESUMED, "launch.requeues resumes runs, which then have no valid time"))
    unnamed = [f"submission.{key}" for key, value in vars(settings.submission).items() if value == UNSPECIFIED]
    if unnamed and request.description.official:  # a plug-in's runs go into a research bundle, which needs neither
        text = f"`mlhpc package` refuses logs without {' and '.join(unnamed)}"
        if closed:
            reasons.append(Reason(Deviation.UNNAMED_SUBMITTER, text))
        else:
            warn(text)
    if not settings.cache.flush:
        reasons.append(Reason(Deviation.CACHE_NOT_FLUSHED, "cache.flush is off"))
    meant_seriously = closed or not reasons
    if total is not None and total < needed:
        kind = "instances" if request.metric == THROUGHPUT else "runs"
        text = f"too few {kind}: {total}, and {description.name} needs {needed}"
        reasons.append(Reason(Deviation.TOO_FEW_RUNS, text))
    if reasons and meant_seriously and not request.launch.trial:
        raise InputError(
            f"this launch could not be submitted: {'; '.join(texts(reasons))}. Fix that, or add launch.trial=true"
        )
    if not reasons and request.metric == THROUGHPUT and request.count == needed:
        warn(f"{needed} instances are the fewest allowed, so one failure leaves no score")
    return reasons
