# The reference's defaults. They suit a global batch of 128 to 256. Give the official checkpoint as weights.
batch_size: 1
max_epochs: 50
submission: {division: closed}
checkpoint: {every: 30min}
hparams:
  base_lr: 0.001
  warmup_lr_init: 0.00001
  warmup_lr_iters: 0
