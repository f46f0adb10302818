# What all convergence points share.
defaults: [reference, _self_]
batch_size: auto
submission: {division: closed}
hparams:
  optimizer: LAMB
  weight_decay: 0.01
