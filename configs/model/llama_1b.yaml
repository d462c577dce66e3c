# The sizes and vocabulary of Llama 3.2 1B.
defaults:
  - tiny
  - _self_

layers: 16
width: 2048
heads: 32
kv_heads: 8
head_dim: null
mlp_width: 8192
vocab_size: 128256
tie_embeddings: true
rope_theta: 500000.0
norm_eps: 1.0e-5
remat: dots
