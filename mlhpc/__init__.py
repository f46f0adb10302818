"""DeepCAM, CosmoFlow and OpenCatalyst training benchmarks on one distributed core."""

__version__ = "0.1.0"
