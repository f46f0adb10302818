"""The interface between the training loop and a benchmark, and plug-ins that implement it."""
