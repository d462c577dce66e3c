# tiny, with latent attention, as in DeepSeek-V3.
defaults:
  - tiny
  - _self_

mixers: [latent]
head_dim: 48
rope_dims: 16
value_dim: 32
q_rank: 64
kv_rank: 32
