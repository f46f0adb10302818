"""Measures a run's energy and memory, and profiles its steps."""
