# @package _global_
# Reinforces a model on the prompts in data.path, or else on the example task.
defaults:
  - override /objective: grpo

model:
  pretrained: HuggingFaceTB/SmolLM2-135M

lora:
  rank: 16  # null trains all weights

epochs: 1
batch_size: auto  # eight prompts
seq_len: auto

optimizer:
  lr: auto  # a fifth of a fine-tune's
  schedule: constant
  weight_decay: 0.0
