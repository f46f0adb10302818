# The convergence point at global batch 256, which takes 11 to 15 epochs of 40 updates.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 256
