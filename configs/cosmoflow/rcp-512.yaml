# The convergence point at global batch 512, which takes 21 to 24 epochs.
# The listed rate is taken as the start of warm-up: published runs logged a peak of 0.024.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 512
hparams:
  dropout: 0
  l2: 0.01
  lr_schedule:
    base_lr: 0.006
    base_batch_size: 128
    n_warmup_epochs: 6
    decay_schedule: {19: 0.5, 21: 0.25, 22: 0.125, 23: 0.0625}
