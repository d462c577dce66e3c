# @package _global_
# The lowest loss that we know on the data and the budget of experiment=shakespeare.
defaults:
  - shakespeare
  - override /optimizer: muon
  - _self_

model:
  qk_norm: true

optimizer:
  lr: 5.0e-3
  update_rms: 0.3
  warmup_steps: 30
  decay_steps: 1100
