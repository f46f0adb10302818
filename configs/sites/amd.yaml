# An example to copy and edit: Slurm, 4 AMD MI250X a node, and the ranks in a container under Apptainer.
kind: slurm
account: my-project
partition: gpu
time: 2:00:00
sbatch_args: [--mem=0]

gpus_per_node: 8              # each half of an MI250X is a GPU
cpus_per_node: 56             # of 64, where the site keeps one core in eight
cpu_bind: cores
modules: [apptainer]
env:
  NCCL_SOCKET_IFNAME: hsn     # RCCL reads NCCL's variables
container:
  runtime: apptainer
  image: /shared/images/mlhpc-rocm.sif
  args: [--rocm]

device: cuda                  # torch's name for ROCm too
