"""The check of a machine, or of every node of a job, before a big run."""
