# Muon on the blocks' matrices, and AdamW on the rest. One rate and one decay serve both.
defaults:
  - adamw
  - _self_

name: muon
momentum: 0.95
iterations: 5  # of Newton-Schulz
update_rms: 0.2  # of a matrix's update, over the rate
