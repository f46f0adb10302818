"""Faster routes to the same numbers, made of stock PyTorch operators: tuned ones for CPUs, and aids for compiling."""
