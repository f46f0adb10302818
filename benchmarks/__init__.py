"""Per-benchmark model and data packages, found through the `mlhpc.benchmarks` entry points."""
