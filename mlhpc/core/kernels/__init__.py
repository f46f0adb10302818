"""Faster routes to the same numbers on a CPU, made of stock PyTorch operations. On other devices they step aside."""
