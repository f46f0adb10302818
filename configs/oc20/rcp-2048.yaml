# The convergence point at global batch 2048, which takes 30 to 34 epochs.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 2048
max_epochs: 48
hparams:
  lr_initial: 0.0016
  warmup_steps: 3908
  lr_milestones: [23448, 31264]
