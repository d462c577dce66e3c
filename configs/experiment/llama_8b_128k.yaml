# @package _global_
# Llama 3 8B on rows of 131,072 tokens, each split over one node of 8 H100s. Pass data.path and
# data.tokenizer.
defaults:
  - override /model: llama_8b

model:
  remat: attention

mesh: "{context:8}"
steps: 1000
batch_size: 8
accumulate: 8
seq_len: 131072

optimizer:
  lr: 3.0e-5
