"""Small helpers for files, processes and text. They know nothing of benchmarks, and import no torch."""
