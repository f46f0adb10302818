"""The commands under `mlhpc data`."""
