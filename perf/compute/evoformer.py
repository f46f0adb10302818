"""One of OpenFold's Evoformer blocks at the official size, forward and backward in float32, beside the baseline.

Each contender runs in a process of its own, they take turns, and all have the same threads. A round times one pass
after an untimed one, with dropout, on 124 centres, 4 templates and 256 residues. Memory is the process's peak, and
`block_gb` the part of it that came after the inputs. `baseline_kept_memory` is the baseline with our allocator setting.
"""

import sys
import time
from collections.abc import Sequence

from perf import harness

CONTENDERS = ("baseline", "ours", "baseline_kept_memory")
_GFLOP = 3 * 216  # of the matrix products, as the block is written


def timed(contender: str, threads: int) -> dict[str, float]:
    import torch

    from mlhpc.benchmarks.openfold.network.stacks import EvoformerBlock, Kept, Masks
    from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
    from mlhpc.core.distributed.allocator import keep_freed_memory
    from perf.baselines.openfold import PlainEvoformerBlock

    if contender != "baseline":
        keep_freed_memory()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    sizes = OpenFoldHparams()
    block, length = EvoformerBlock(sizes), sizes.train_sequence_crop_size
    for parameter in block.parameters():  # fresh weights would make most results zero
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    plain = PlainEvoformerBlock(block.state_dict(), sizes.msa_heads, sizes.pair_heads)
    templates = (torch.rand(1, sizes.max_templates, length) < 0.8).float()
    masks = Masks.of(torch.ones(1, length), torch.ones(1, sizes.max_msa_clusters, length), templates)
    m = torch.randn(*masks.cells.shape, sizes.c_m, requires_grad=True)
    z = torch.randn(1, length, length, sizes.c_z, requires_grad=True)
    gradients, before = (torch.randn_like(m), torch.randn_like(z)), harness.peak_bytes()

    for _ in range(2):
        began = time.perf_counter()
        if contender == "ours":
            outputs, parameters = block(m, z, masks, Kept.draw(z, m)), block.parameters()
        else:
            outputs, parameters = plain(m, z, masks.cells, torch.ones(1, length, length)), plain.parameters.values()
        halfway = time.perf_counter()
        torch.autograd.grad(outputs, [m, z, *parameters], gradients)
        seconds = time.perf_counter() - began
        del outputs
    peak = harness.peak_bytes()
    return {
        "seconds": seconds,
        "forward_seconds": halfway - began,
        "peak_gb": peak / 1e9,
        "block_gb": (peak - before) / 1e9,
    }


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=harness.cores())
    args = parser.parse_args(argv)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for number in range(args.rounds):
        for name, found in runs.items():
            found.append(harness.in_fresh_process(timed, name, args.threads))
            print(f"round {number + 1}, {name}: {found[-1]['seconds']:.3g} s", file=sys.stderr)
    figures = {
        name: {key: harness.spread([run[key] for run in found]) for key in found[0]} for name, found in runs.items()
    }

    def ratio(key: str, first: str, second: str) -> float:
        return figures[first][key]["median"] / figures[second][key]["median"]

    document = {
        "threads": args.threads,
        "speedup": ratio("seconds", "baseline", "ours"),
        "speedup_over_kept_memory": ratio("seconds", "baseline_kept_memory", "ours"),
        "memory_ratio": ratio("peak_gb", "ours", "baseline"),
        "gflop_per_second": _GFLOP / figures["ours"]["seconds"]["median"],
    }
    harness.report({**document, **figures}, args.json)
