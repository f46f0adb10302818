"""Our training step (forward, backward, optimiser) and each baseline's, on batches that are in memory already."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Step = Callable[[int], object]  # of the batch's number


class Workload(NamedTuple):
    benchmark: str
    root: Path
    size: int  # of a batch
    batches: int
    threads: int
    device: str = "cpu"

    def indices(self) -> list[range]:
        return [range(start, start + self.size) for start in range(0, self.size * self.batches, self.size)]


def opened(benchmark: str, root: Path, *pairs: str) -> tuple[Any, Any, Any]:
    """Return the description, the reference's settings, and the data."""
    from mlhpc.core.config import loader, registry
    from mlhpc.core.data.datasets import open_data

    description = registry.find(benchmark)
    settings = loader.load(description, None, ["preset=reference", f"data.dir={root}", *pairs])
    return description, settings, open_data(description, settings.data)


def plugged(case: Workload, *pairs: str) -> tuple[Any, Any]:
    """Return the benchmark and its training split, as `mlhpc train` would set them up."""
    from mlhpc.core.config.settings import Batching
    from mlhpc.core.distributed import collectives
    from mlhpc.core.distributed import device as devices

    description, settings, data = opened(
        case.benchmark, case.root, f"threads={case.threads}", f"device={case.device}", *pairs
    )
    chosen = devices.configure(settings, 0, case.threads)
    group = collectives.Group(device=chosen.device)
    return description.benchmark()(settings, data.facts, Batching(1, case.size, 1), chosen, group), data.train


def ours(case: Workload, pairs: Sequence[str]) -> Step:
    from mlhpc.core.step.warmup import warmed_up_step

    benchmark, source = plugged(case, *(["warmup_batches=0"] if case.device == "cpu" else []), *pairs)
    device = benchmark.hardware.device
    model = benchmark.model().to(device)
    if benchmark.settings.compile:
        benchmark.compile(model)
    train_step = warmed_up_step(benchmark, model, [case.size], [])
    model.train()
    batches = [benchmark.collate([source.read(index) for index in indices]) for indices in case.indices()]
    batches = [{name: value.to(device) for name, value in batch.items()} for batch in batches]

    def step(number: int) -> None:
        # A step may use up its batch, so it gets a copy.
        train_step.accumulate({name: value.clone() for name, value in batches[number].items()})
        train_step.update(1e-4)
        train_step.reports()

    return step


def baseline(case: Workload) -> Step:
    if case.benchmark == "cosmoflow":
        from perf.baselines import cosmoflow

        cosmoflow.use_threads(case.threads)
        batches = list(
            cosmoflow.dataset(sorted(case.root.glob("train/*.tfrecord")), (128, 128, 128, 4), case.size).take(
                case.batches
            )
        )
        model = cosmoflow.network((128, 128, 128, 4))
        return lambda number: model.train_on_batch(*batches[number])

    import torch

    torch.set_num_threads(case.threads)
    torch.backends.cudnn.benchmark = True
    _, settings, data = opened(case.benchmark, case.root)
    if case.benchmark == "deepcam":
        from mlhpc.benchmarks.deepcam.model import DeepLab
        from perf.baselines import deepcam

        network = deepcam.PlainDeepLab(DeepLab(16).to(case.device).state_dict())
        optimizer = torch.optim.Adam(network.parameters.values(), 1e-4, eps=1e-6, weight_decay=1e-6)
        load = deepcam.loader(case.root)
        loaded = [[load(data.train.path(index)) for index in indices] for indices in case.indices()]
        batches = [[torch.cat(parts).to(case.device) for parts in zip(*batch, strict=True)] for batch in loaded]
        del loaded
    else:
        from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
        from perf.baselines import oc20

        network = oc20.PlainDimeNet(DimeNetPlusPlus(settings.hparams).to(case.device).state_dict())
        optimizer = torch.optim.AdamW(network.parameters.values(), 1e-4)
        joined = [oc20.join([data.train.read(index) for index in indices]) for indices in case.indices()]
        batches = [[{name: value.to(case.device) for name, value in batch.items()}] for batch in joined]

    def step(number: int) -> None:
        optimizer.zero_grad()
        network.loss(*batches[number]).backward()
        optimizer.step()

    return step
