"""`python -m perf NAME [OPTIONS]` runs one measurement; `--help` after its name explains it."""

import importlib
import sys

MEASUREMENTS = {
    "steps": "a training step of each benchmark, beside its baseline",
    "counts": "the operators and bytes of a GPU's step, counted without one",
    "loop": "the CPU time of the training loop around a step",
    "training": "whole epochs, two ranks and growing batches, beside the bare step",
    "gpu": "the GPU check: its tests, then steps beside the baselines",
    "loaders": "the CPU time to load a sample, beside the reference's way",
    "pipeline": "what a sample costs from a packed file to the training process, beside torch's DataLoader",
    "data-scale": "start-up on half a million files, and a conversion's memory",
    "tfrecords": "our TFRecords in TensorFlow, and the reverse",
    "convergence": "the default runs over several seeds",
    "scoring": "`mlhpc score` beside MLCommons' tools",
    "pruning": "what pruning would gain on published results",
    "pace": "the bands of convergence, from published logs",
    "launch": "the start gate and the supervisor, with many instances",
    "rendezvous": "the store's requests and rank 0's CPU time, with thousands of ranks",
    "sharing": "two runs on the same cores, beside one alone",
    "meters": "what measuring energy and memory costs a step",
    "faults": "whether `mlhpc assess` names planted faults first",
    "feed": "`mlhpc feed` on storage throttled to a known rate",
    "report": "the size and the build time of the largest report",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in MEASUREMENTS:
        print(__doc__, *(f"  {name:<13}{summary}" for name, summary in MEASUREMENTS.items()), sep="\n")
        sys.exit(0 if name in ("-h", "--help") else 2)
    sys.argv[:2] = [f"python -m perf {name}"]
    sys.exit(importlib.import_module(f"perf.{name.replace('-', '_')}").main(sys.argv[1:]))


if __name__ == "__main__":
    main()
