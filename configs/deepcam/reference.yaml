# The reference's defaults. They name no schedule, which the closed division demands: start from an rcp preset for that.
batch_size: 1
max_epochs: 30
checkpoint: {every: 30min}
hparams:
  optimizer: Adam
  start_lr: 0.001
  optimizer_betas: [0.9, 0.999]
  weight_decay: 1e-6
