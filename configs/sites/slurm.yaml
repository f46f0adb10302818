# Slurm's default partition and account. From a login node it submits a job; in an allocation it runs there.
kind: slurm
