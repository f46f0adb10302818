"""Presets: a folder of YAML files per benchmark, composed by Hydra."""

from pathlib import Path

FOLDER = Path(__file__).parent
