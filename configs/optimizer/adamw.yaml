name: adamw
lr: 3.0e-3  # or auto, which a wide or a pretrained model gets if nothing else is said
schedule: cosine  # cosine, wsd or constant
min_lr: null  # null: a tenth of lr
warmup_steps: null  # null: 5% of the run, at most 2,000
decay_steps: null  # null: all steps after warm-up (cosine), or the last 20% (wsd)
weight_decay: 0.1
b1: 0.9
b2: 0.95
eps: 1.0e-8
clip_norm: 1.0  # null turns clipping off
compact: false  # true holds weights, gradients and moments in 7 bytes a parameter, not 16
offload: false  # true keeps its state in host memory
