format: 1
benchmark: cosmoflow
preset: mini
seed: 1
max_epochs: 1
max_steps: null
batch_size: 4
global_batch_size: null
eval_batch_size: 4
target: 0.124
weights: null
device: cpu
precision: fp32
channels_last: null
compile: false
backend: gloo
threads: null
warmup_batches: null
log_every: 0
rules: 3.0.0
submission:
  org: unspecified
  division: open
  status: onprem
  platform: unspecified
checkpoint:
  every: '1'
cache:
  flush: true
  command: null
timeout:
  start: 300.0
  silence: 60.0
  stall: 1800.0
data:
  dir: null
  stage_dir: null
  stage_workers: null
  stage_seed: 0
  workers: null
  train_samples: null
  eval_samples: null
  generate:
    train: 8
    validation: 2
    seed: 0
    side: 2
  sample_shape: null
hparams:
  gradient_accumulation_frequency: 1
  l2: 0.0
  dropout: 0.0
  momentum: 0.9
  lr_schedule:
    base_lr: 0.003
    scaling: sqrt
    base_batch_size: 4
    n_warmup_epochs: 0
    decay_schedule:
      6: 0.25
  apply_log: true
  conv_size: 1
  kernel_size: 3
  n_conv_layers: 1
  fc1_size: 2
  fc2_size: 2
