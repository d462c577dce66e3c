# The sizes and vocabulary of gpt-oss-20b.
defaults:
  - tiny
  - _self_

layers: 24
width: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab_size: 201088
rope_theta: 150000.0
rope_scaling: {kind: yarn, factor: 32, original_context: 4096, beta_fast: 32, beta_slow: 1, truncate: false}
sliding_window: 128
full_attention_layers: [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23]
attention_sinks: true
qkv_bias: true
out_bias: true
mlp_bias: true
activation: clamped_swiglu
remat: dots

experts: 32
experts_per_token: 4
expert_width: 2880
