# The sizes and vocabulary of Qwen3-30B-A3B.
defaults:
  - tiny
  - _self_

layers: 48
width: 2048
heads: 32
kv_heads: 4
head_dim: 128
vocab_size: 151936
rope_theta: 1000000.0
norm_eps: 1.0e-6
qk_norm: true
remat: dots

experts: 128
experts_per_token: 8
expert_width: 768
