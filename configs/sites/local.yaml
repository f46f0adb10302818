# This machine, with no launcher: a rank per GPU, or per core.
kind: local
