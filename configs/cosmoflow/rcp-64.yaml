# The convergence point at global batch 64, which takes 17 to 20 epochs.
# The published table gives no factor for the second boundary, which is never reached; this is the default.
defaults: [reference, _self_]
batch_size: auto
global_batch_size: 64
hparams:
  dropout: 0
  l2: 0.01
  lr_schedule:
    base_lr: 0.001
    base_batch_size: 64
    n_warmup_epochs: 4
    decay_schedule: {16: 0.25, 32: 0.125}
