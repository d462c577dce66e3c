# tiny, with gated DeltaNet in three layers of four, as in Qwen3.5.
defaults:
  - tiny
  - _self_

mixers: [deltanet, deltanet, deltanet, attention]
rope_dims: 8
norm_offset: true
qk_norm: true
attention_gate: true
