# An example to copy and edit: an HPE Cray EX with Slurm, Slingshot and 4 AMD MI250X a node, such as LUMI or Frontier.
# It has not been run on such a machine. Take the names of modules and folders from your site's guide.
kind: slurm
account: my-project
partition: standard-g
time: 2:00:00
sbatch_args: [--threads-per-core=1, --mem=0]

gpus_per_node: 8              # each half of an MI250X is a GPU
gpu_request: gpus-per-node
cpus_per_node: 56             # of 64, since the system keeps one core in eight
# Each rank gets the seven cores that are nearest to its GPU. These masks are for runs that fill their nodes.
cpu_bind: mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,0xfe00,0xfe00000000,0xfe0000000000
modules: [rocm]
env:                          # RCCL reads NCCL's variables
  NCCL_SOCKET_IFNAME: hsn
  NCCL_NET_GDR_LEVEL: PHB
  FI_MR_CACHE_MONITOR: userfaultfd
  LD_LIBRARY_PATH: /opt/aws-ofi-rccl/lib:$LD_LIBRARY_PATH   # the libfabric plug-in; without it RCCL uses sockets

device: cuda                  # torch's name for ROCm too
# data:
#   stage_dir: /mnt/bb/$USER  # where nodes have disks of their own
