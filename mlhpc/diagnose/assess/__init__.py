"""The five-topic assessment: short experiments, their scores, and the cause that they point to."""
