# The convergence point at global batch 128, which takes 6 to 8 epochs.
defaults: [_rcp, _self_]
global_batch_size: 128
hparams:
  start_lr: 0.00155
  lr_warmup_steps: 0
  lr_schedule: {type: cosine_annealing, t_max: 9000, eta_min: 0}
