# @package _global_
# Fine-tunes a Hugging Face model on data.path: conversations, prompts and completions, or text.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M

data:
  pack: true

epochs: 3
batch_size: auto
seq_len: auto

optimizer:
  lr: auto  # 1e-4, and less for a model that is wider than 576
  weight_decay: 0.0
