# @package _global_
# Tiny Shakespeare within nanoGPT's CPU budget: 900,000 parameters and 1,536,000 tokens.
data:
  path: tinyshakespeare.txt  # data/tinyshakespeare/input.txt of karpathy/char-rnn
  val_fraction: 0.1

steps: 1500
batch_size: 8
seq_len: 128

optimizer:
  lr: 2.0e-3
  schedule: wsd
  min_lr: 0.0
