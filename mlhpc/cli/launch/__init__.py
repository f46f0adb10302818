"""The commands under `mlhpc launch`, and `mlhpc status`."""
