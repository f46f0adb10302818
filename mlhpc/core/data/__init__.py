"""Samples on disk, the sampler that orders them, and the loader that brings them to the device."""
