# The convergence point at global batch 1024, which takes 36 to 43 epochs.
# The published table gives no factor for the second boundary, which is never reached; this is the default.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 1024
hparams:
  dropout: 0.5
  l2: 0
  lr_schedule:
    base_lr: 0.012
    base_batch_size: 1024
    n_warmup_epochs: 0
    decay_schedule: {32: 0.25, 64: 0.125}
