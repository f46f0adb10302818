"""Time to solution, throughput, the convergence test and pruning."""
