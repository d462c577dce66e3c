# @package _global_
# Teaches a small model to predict the text in data.path as a larger one does.
defaults:
  - override /objective: distill

model:
  pretrained: HuggingFaceTB/SmolLM2-135M

objective:
  teacher: HuggingFaceTB/SmolLM2-360M

data:
  pack: true

epochs: 1
batch_size: auto
seq_len: auto

optimizer:
  lr: auto
  weight_decay: 0.0
