# The convergence point at global batch 128, which takes 14 to 21 epochs of 40 updates.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 128
