# The convergence point at global batch 1024, which takes 12 to 14 epochs.
defaults: [_rcp, _self_]
global_batch_size: 1024
hparams:
  start_lr: 0.004
  lr_warmup_steps: 200
  lr_schedule: {type: multistep, milestones: [1100, 4096], decay_rate: 0.1}
