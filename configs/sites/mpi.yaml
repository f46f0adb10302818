# An mpiexec for each run. The nodes are those of site.hosts=n[01-16] or site.hostfile=FILE,
# or else those of the PBS, LSF or Flux allocation, or else this machine.
kind: mpi
