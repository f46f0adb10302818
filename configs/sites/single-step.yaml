# For a Slurm that limits a job's steps or srun's ports: one step holds every instance, wave after wave.
# mlhpc then divides each node's GPUs itself. backend=mpi is not available.
kind: slurm
single_step: true
