# A reduced network on short generated chains, trained from scratch to an unofficial target in about a minute.
batch_size: 2
max_epochs: 30
target: 0.3
data:
  generate: {train: 128, validation: 16}
hparams:
  base_lr: 0.005
  warmup_lr_iters: 20
  train_sequence_crop_size: 24
  max_msa_clusters: 4
  max_extra_msa: 8
  max_templates: 1
  num_recycling_iters: 0
  dropout: false
  c_m: 32
  c_z: 16
  c_s: 48
  c_t: 8
  c_e: 8
  evoformer_blocks: 1
  extra_msa_blocks: 1
  template_blocks: 1
  structure_blocks: 3
  msa_heads: 4
  msa_head_dim: 8
  extra_msa_head_dim: 4
  outer_dim: 8
  pair_heads: 2
  pair_head_dim: 8
  template_head_dim: 4
  ipa_heads: 4
  ipa_head_dim: 8
  ipa_qk_points: 4
  ipa_v_points: 4
  angle_dim: 16
  plddt_dim: 16
