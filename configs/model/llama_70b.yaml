# The sizes and vocabulary of Llama 3 70B.
defaults:
  - tiny
  - _self_

layers: 80
width: 8192
heads: 64
kv_heads: 8
head_dim: null
mlp_width: 28672
vocab_size: 128256
tie_embeddings: false
rope_theta: 500000.0
norm_eps: 1.0e-5
remat: full
