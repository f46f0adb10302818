# The reference's defaults. Its schedule suits a global batch of 256: 32 ranks.
batch_size: 8
max_epochs: 30
submission: {division: closed}
checkpoint: {every: 30min}
hparams:
  lr_initial: 0.0004
  warmup_steps: 31252
  warmup_factor: 0.2
  lr_milestones: [125008, 187512, 250016]
  lr_gamma: 0.1
