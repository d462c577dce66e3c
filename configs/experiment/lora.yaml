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
batch_size: auto
seq_len: auto

optimizer:
  lr: auto  # 1e-3, and less for a model that is wider than 576
  weight_decay: 0.0
