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
  lr: 1.0e-4  # for models of a few billion parameters, use 1e-5 to 2e-5
  weight_decay: 0.0
