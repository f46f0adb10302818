# The convergence point at global batch 512, which takes 10 to 16 epochs.
defaults: [_rcp, _self_]
global_batch_size: 512
hparams:
  start_lr: 0.004
  lr_warmup_steps: 100
  lr_schedule: {type: multistep, milestones: [2048, 4096], decay_rate: 0.1}
