"""Presets, one Hydra group per benchmark."""
