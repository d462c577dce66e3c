# @package _global_
# Trains adapters for a Hugging Face model on data.path. Its own weights stay frozen, in FP8.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  remat: full  # With memory to spare, none is about a third faster.

lora:
  rank: 16

data:
  pack: true

epochs: 3
batch_size: 8
seq_len: 512

optimizer:
  lr: 3.0e-4
  weight_decay: 0.0
