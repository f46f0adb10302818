# An example to copy and edit: Slurm, nodes without GPUs, and gradients over the site's MPI.
kind: slurm
account: my-project
partition: compute
time: 12:00:00

gpus_per_node: 0
cpus_per_node: 128
ranks_per_node: 8             # one per memory domain, with 16 threads each
cpu_bind: cores
modules: [gcc, openmpi]
mpi: pmix                     # what `srun --mpi=list` offers and that MPI was built for
# setup:                      # shell code, run by the batch script
#   - ulimit -s unlimited

device: cpu
backend: mpi
