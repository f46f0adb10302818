# The convergence point at global batch 256, which takes 9 epochs.
defaults: [_rcp, _self_]
global_batch_size: 256
hparams:
  start_lr: 0.002
  lr_warmup_steps: 0
  lr_schedule: {type: multistep, milestones: [4096, 8192], decay_rate: 0.1}
