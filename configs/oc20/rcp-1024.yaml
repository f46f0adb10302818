# The convergence point at global batch 1024, which takes 22 to 25 epochs.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 1024
max_epochs: 30
hparams:
  lr_initial: 0.0012
  warmup_steps: 7816
  lr_milestones: [31264, 46896]
