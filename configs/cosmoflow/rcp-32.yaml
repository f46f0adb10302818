# The convergence point at global batch 32, which takes 6 to 9 epochs.
# The listed rate is taken as the start of warm-up: published runs logged a peak of 0.004.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 32
hparams:
  dropout: 0.5
  l2: 0
  lr_schedule:
    base_lr: 0.001
    base_batch_size: 8
    n_warmup_epochs: 2
    decay_schedule: {4: 0.25, 6: 0.0625}
