data:
  generate: {train: 256, validation: 64}
hparams:
  learning_rate: 0.003
