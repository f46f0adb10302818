# The convergence point at global batch 128, which takes 16 to 19 epochs.
# The listed rate, 0.004, is taken as the peak.
# The published table gives no factor for the second boundary, which is never reached; this is the default.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 128
hparams:
  dropout: 0.5
  l2: 0
  lr_schedule:
    base_lr: 0.001
    base_batch_size: 32
    n_warmup_epochs: 4
    decay_schedule: {16: 0.25, 32: 0.125}
