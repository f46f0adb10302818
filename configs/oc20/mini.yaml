# Small generated slabs, trained to the official target in well under a minute on a laptop.
batch_size: 8
max_epochs: 30
data:
  generate: {train: 256, validation: 64}
hparams:
  lr_initial: 0.0005
  warmup_steps: 10
  warmup_factor: 0.2
  lr_milestones: [160, 480]
  lr_gamma: 0.3
