"""One rank's training step: the passes, the all-reduce of gradients, the update, and its warm-up."""
