name: sgd
lr: 0.1
schedule: constant
min_lr: null
warmup_steps: 0
decay_steps: null
weight_decay: 0.0
clip_norm: null
compact: false  # true holds weights and gradients in 5 bytes a parameter, not 8
offload: false  # true keeps its state in host memory
