# The reference's defaults. On 16 ranks they give the rules' baseline, a global batch of 64.
batch_size: 4
max_epochs: 128
submission: {division: closed}
checkpoint: {every: 30min}
hparams:
  dropout: 0.5
  l2: 0
  momentum: 0.9
  lr_schedule:
    base_lr: 0.001
    scaling: linear
    base_batch_size: 64
    n_warmup_epochs: 4
    # decay_schedule is the schema's {32: 0.25, 64: 0.125}. Hydra would merge it into the presets that build on this one.
