# @package _global_
# Aligns a chat model with the preference pairs in data.path, or else with the example task's.
defaults:
  - override /objective: dpo

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16  # null trains all weights

epochs: 1
batch_size: auto
seq_len: auto

optimizer:
  lr: auto  # a tenth of a fine-tune's
  weight_decay: 0.0
