# Small generated fields, trained to the official target in about half a minute on a laptop.
batch_size: 8
max_epochs: 30
data:
  generate: {train: 64, validation: 16}
hparams:
  optimizer: AdamW
  start_lr: 0.002
  lr_schedule: {type: multistep, milestones: [64], decay_rate: 0.25}
