# The sizes and vocabulary of Mixtral 8x7B.
defaults:
  - tiny
  - _self_

layers: 32
width: 4096
heads: 32
kv_heads: 8
vocab_size: 32000
rope_theta: 1000000.0
remat: dots

experts: 8
experts_per_token: 2
expert_width: 14336
