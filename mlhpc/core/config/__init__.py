"""Settings: their schema, how they are loaded, and the registry of benchmarks. No torch."""
