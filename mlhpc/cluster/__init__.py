"""What a node and its scheduler can tell us: cores, GPUs, hosts, Slurm and the launcher's variables. No torch."""
