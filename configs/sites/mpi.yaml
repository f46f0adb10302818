# An mpiexec for each run. Add site.hosts=n[01-16] or site.hostfile=FILE; without them, this machine.
kind: mpi
