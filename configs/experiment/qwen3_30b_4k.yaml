# @package _global_
# Qwen3-30B-A3B at length 4,096, on two nodes of 8 H100s. Pass data.path and data.tokenizer.
defaults:
  - override /model: qwen3_30b_a3b
  - override /precision: fp8_block

model:
  remat: dots

mesh: 16x1
steps: 10000
batch_size: 512
accumulate: 8
seq_len: 4096

optimizer:
  lr: 3.0e-4
