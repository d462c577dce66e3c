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
  lr: 1.0e-3  # for models of a few billion parameters, use 1e-4 to 2e-4
  weight_decay: 0.0
