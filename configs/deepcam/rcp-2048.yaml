# The convergence point at global batch 2048, which takes 22 to 26 epochs.
defaults: [_rcp, _self_]
global_batch_size: 2048
hparams:
  start_lr: 0.0055
  lr_warmup_steps: 400
  lr_schedule: {type: multistep, milestones: [800], decay_rate: 0.1}
