# The convergence point at global batch 256, which takes 18 to 22 epochs.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 256
max_epochs: 30
hparams:
  lr_initial: 0.0004
  warmup_steps: 31252
  lr_milestones: [125008, 187512, 250016]
