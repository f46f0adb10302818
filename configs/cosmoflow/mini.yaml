# Small generated cubes, trained to the official target in about half a minute on a laptop.
batch_size: 4
max_epochs: 30
data:
  generate: {train: 128, validation: 32}
hparams:
  dropout: 0
  lr_schedule:
    base_lr: 0.002
    scaling: sqrt
    base_batch_size: 4
    n_warmup_epochs: 0
    decay_schedule: {6: 0.25}
