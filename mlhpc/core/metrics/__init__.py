"""Measuring a run's energy and memory, and profiling its steps."""
