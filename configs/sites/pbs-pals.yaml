# An example to copy and edit: PBS, with the mpiexec of Cray's PALS and 4 NVIDIA GPUs a node, such as Polaris.
# It has not been run on such a machine. Start mlhpc in a job of your own, whose nodes it finds in PBS_NODEFILE:
#
#   #PBS -A my-project -l select=16 -l place=scatter -l walltime=2:00:00
#   cd "$PBS_O_WORKDIR"
#   exec mlhpc launch tts cosmoflow site=pbs-pals launch.ranks=64 ...
kind: mpi
mpiexec_kind: pals

gpus_per_node: 4
cpu_bind: cores               # mlhpc divides each node's cores among its ranks, in order
env:
  CUDA_VISIBLE_DEVICES: 3,2,1,0   # where the last GPU is nearest to the first cores
  NCCL_SOCKET_IFNAME: hsn
  NCCL_NET_GDR_LEVEL: PHB
  LD_LIBRARY_PATH: /opt/aws-ofi-nccl/lib:$LD_LIBRARY_PATH   # the libfabric plug-in; without it NCCL uses sockets

device: cuda
data:
  stage_dir: /local/scratch/$USER
