# The sizes and vocabulary of DeepSeek-V3, without its layer for multi-token prediction.
defaults:
  - tiny
  - _self_

layers: 61
width: 7168
heads: 128
head_dim: 192
vocab_size: 129280
norm_eps: 1.0e-6
remat: full

mixers: [latent]
q_rank: 1536
kv_rank: 512
rope_dims: 64
value_dim: 128
rope_interleaved: true

experts: 256
experts_per_token: 8
expert_width: 2048
shared_width: 2048
dense_layers: [0, 1, 2]
dense_width: 18432
sigmoid_router: true
router_bias: true
expert_groups: 8
groups_per_token: 4
gate_scale: 2.5
