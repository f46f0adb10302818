"""`python -m perf NAME [OPTIONS]` runs one measurement; `--help` after its name explains it."""

import importlib
import sys

# Each name's sub-package and summary.
MEASUREMENTS = {
    "steps": ("compute", "a training step of each benchmark, beside its baseline"),
    "evoformer": ("compute", "one of OpenFold's blocks at the official size, beside its baseline"),
    "counts": ("compute", "the operators and bytes of a GPU's step, counted without one"),
    "loop": ("compute", "the CPU time of the training loop around a step"),
    "training": ("compute", "whole epochs, two ranks and growing batches, beside the bare step"),
    "gpu": ("compute", "the GPU check: its tests, then `mlhpc bench --tune`"),
    "bench": ("compute", "the time that `mlhpc bench` takes, and its rate beside an epoch's"),
    "loaders": ("loading", "the CPU time to load a sample, beside the reference's way"),
    "pipeline": (
        "loading",
        "what a sample costs from a packed file to the training process, beside torch's DataLoader",
    ),
    "data-scale": ("loading", "start-up on half a million files, and a conversion's memory"),
    "chains": ("loading", "OpenFold's features beside the reference's way, and its start-up with the official tables"),
    "flush": ("loading", "how many data files are opened before the clock, on up to 512 nodes"),
    "tfrecords": ("loading", "our TFRecords in TensorFlow, and the reverse"),
    "convergence": ("compute", "the default runs over several seeds"),
    "scoring": ("analysis", "`mlhpc score` beside MLCommons' tools"),
    "pruning": ("analysis", "what pruning would gain on published results"),
    "pace": ("analysis", "the bands of convergence, from published logs"),
    "launch": ("scale", "the start barrier and the supervisor, with many instances"),
    "rendezvous": ("scale", "the store's requests and rank 0's CPU time, with thousands of ranks"),
    "sharing": ("compute", "two runs on the same cores, beside one alone"),
    "memory": ("compute", "whether OpenCatalyst's memory levels off over thousands of batch shapes"),
    "meters": ("compute", "what measuring energy and memory costs a step"),
    "faults": ("scale", "whether `mlhpc assess` names planted faults first"),
    "feed": ("loading", "`mlhpc feed` on storage throttled to a known rate"),
    "report": ("analysis", "the size and the build time of the largest report"),
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in MEASUREMENTS:
        print(__doc__, *(f"  {name:<13}{summary}" for name, (_, summary) in MEASUREMENTS.items()), sep="\n")
        sys.exit(0 if name in ("-h", "--help") else 2)
    sys.argv[:2] = [f"python -m perf {name}"]
    package, _ = MEASUREMENTS[name]
    sys.exit(importlib.import_module(f"perf.{package}.{name.replace('-', '_')}").main(sys.argv[1:]))


if __name__ == "__main__":
    main()
