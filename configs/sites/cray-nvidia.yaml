# An example to copy and edit: an HPE Cray EX with Slurm, Slingshot and 4 NVIDIA GPUs a node, such as Perlmutter.
# It has not been run on such a machine. Take the names of modules and folders from your site's guide.
kind: slurm
account: my-project
constraint: gpu
qos: regular
time: 2:00:00

gpus_per_node: 4
gpu_request: gpus-per-node    # every rank sees all four, which NCCL needs to use NVLink
cpus_per_node: 128            # 64 cores with two threads each
cpu_bind: cores
modules: [pytorch, nccl]      # an NCCL with the libfabric plug-in; without it NCCL uses sockets
env:
  NCCL_SOCKET_IFNAME: hsn
  NCCL_NET_GDR_LEVEL: PHB
  FI_MR_CACHE_MONITOR: userfaultfd
  FI_CXI_DISABLE_HOST_REGISTER: 1

device: cuda
