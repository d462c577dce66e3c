# The sizes and vocabulary of Llama 3 8B.
defaults:
  - tiny
  - _self_

layers: 32
width: 4096
heads: 32
kv_heads: 8
head_dim: null
mlp_width: 14336
vocab_size: 128256
tie_embeddings: false
rope_theta: 500000.0
norm_eps: 1.0e-5
remat: dots
