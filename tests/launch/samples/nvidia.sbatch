#!/bin/bash
#SBATCH --job-name=cosmoflow-throughput
#SBATCH --account=my-project
#SBATCH --partition=gpu
#SBATCH --time=2:00:00
#SBATCH --nodes=256
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --output=mlhpc-%j.out
#SBATCH --open-mode=append
#SBATCH --mem=0

# Written by mlhpc X: 64 instances of cosmoflow with 16 ranks each, 64 at a time on 256 nodes.
# Edit it as you like, and submit it with sbatch.

# With exec, Slurm's signals reach the supervisor.
exec /env/bin/python -m mlhpc launch throughput cosmoflow --config /dev/stdin <<'END OF SETTINGS'
format: 2
benchmark: cosmoflow
checkpoint:
  every: never
site:
  kind: slurm
  gpus_per_node: 4
  cpus_per_node: 64
  cpu_bind: cores
  env:
    NCCL_DEBUG: WARN
    NVIDIA_VISIBLE_DEVICES: all
    NVIDIA_DRIVER_CAPABILITIES: compute,utility
  container:
    runtime: pyxis
    image: /shared/images/mlhpc.sqsh
    mounts:
    - /scratch
  ranks_per_node: 4
device: cuda
launch:
  instances: 64
  ranks:
  - 16
out: /scratch/night
END OF SETTINGS
