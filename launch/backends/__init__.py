"""Starting ranks: locally, through mpiexec or through Slurm."""
