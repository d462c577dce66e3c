# The sizes and vocabulary of Qwen3.5-9B's text model.
defaults:
  - tiny
  - _self_

layers: 32
width: 4096
heads: 16
kv_heads: 4
head_dim: 256
mlp_width: 12288
vocab_size: 248320
rope_theta: 10000000.0
rope_dims: 64
norm_eps: 1.0e-6
norm_offset: true
qk_norm: true
attention_gate: true
remat: dots

mixers: [deltanet, deltanet, deltanet, attention]
deltanet_heads: 16
deltanet_value_heads: 32
deltanet_dim: 128
