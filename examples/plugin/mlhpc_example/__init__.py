"""What mlhpc knows of the three benchmarks. Login nodes import this module, so it leaves torch to the others."""

from pathlib import Path

import mlhpc


class Size:
    width: int = mlhpc.setting(64, "features in each hidden layer", at_least=1)


PENDULUM = mlhpc.define(
    "pendulum",
    "a small network finds a pendulum's frequency and damping in a noisy record of its swing",
    benchmark="mlhpc_example.pendulum:Pendulum",
    generate="mlhpc_example.swing:swing",
    metric="mean absolute error",
    target=0.06,
    hparams=Size,
    presets=Path(__file__).with_name("presets"),
)

POOLED = mlhpc.derive(
    "cosmoflow-pooled",
    "CosmoFlow with one convolution and a mean over the whole cube",
    base="cosmoflow",
    benchmark="mlhpc_example.pooled:PooledCosmoFlow",
    hparams=Size,
)

SCHNET = mlhpc.derive(
    "oc20-schnet",
    "OpenCatalyst with torch-geometric's SchNet",
    base="oc20",
    benchmark="mlhpc_example.schnet:SchNetCatalyst",
    hparams=Size,
)
