"""What measuring energy and memory costs a training step.

The meters read counter files laid out like a two-socket node's, which 7 other runs share. Memory is read once, after
the clock has stopped. Spells of steps with and without the meters take turns, on one thread.

sampler_share    the CPU time of the meters, start and stop included, over the steps' time: the cost with no idle core
step_ratio       a step's time with the meters over that without, per pair of spells; mostly the machine's noise
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perf import contenders, harness
from perf.contenders import Workload

_NEIGHBOURS = 7


def _lay_out_counters(root: Path) -> None:
    for socket in range(2):
        for zone, name in ((f"intel-rapl:{socket}", f"package-{socket}"), (f"intel-rapl:{socket}:0", "dram")):
            (folder := root / "class" / "powercap" / zone).mkdir(parents=True)
            for file, content in (("name", name), ("energy_uj", 1), ("max_energy_range_uj", 262_143_328_850)):
                (folder / file).write_text(f"{content}\n")


def measured(case: Workload, scratch: Path, seconds: float, rounds: int) -> dict[str, Any]:
    import torch

    from mlhpc.core.metrics import counters, energy
    from mlhpc.core.metrics.meters import Meters

    _lay_out_counters(scratch)
    counters.SYSFS = energy.SHARED_MEMORY = scratch
    step = contenders.ours(case, [])
    step(0)
    neighbours = [energy.EnergyMeter(counters.of_node()) for _ in range(_NEIGHBOURS)]

    def spell() -> tuple[float, int]:
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            step(0)
            steps += 1
        return time.perf_counter() - began, steps

    shares, ratios, bare = [], [], []
    for _ in range(rounds):
        plain, plain_steps = spell()
        meters, before = Meters(torch.device("cpu"), reads_node=True), time.process_time()
        meters.start()
        own = time.thread_time()
        metered, metered_steps = spell()
        own = time.thread_time() - own
        meters.stop()
        shares.append((time.process_time() - before - own) / metered)
        ratios.append(metered / metered_steps / (plain / plain_steps))
        bare.append(1000 * plain / plain_steps)
    for neighbour in neighbours:
        neighbour.stop()
    figures = {"sampler_share": shares, "step_ratio": ratios, "step_ms": bare}
    return {name: harness.spread(values) for name, values in figures.items()}


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="of a spell")
    parser.add_argument("--rounds", type=int, default=5)
    args, results = parser.parse_args(argv), {}
    for benchmark in args.only:
        with harness.scratch() as folder:
            harness.mlhpc("data", "generate", benchmark, folder / "data", "train=2", "validation=1")
            case = Workload(benchmark, folder / "data", 2, 1, 1)
            results[benchmark] = harness.in_fresh_process(
                measured, case, folder, args.seconds, args.rounds, OMP_NUM_THREADS="1"
            )
    harness.report({"meters": results}, args.json)
