# Delayed scaling: E4M3 inputs and weights, E5M2 output gradients.
recipe: delayed
dtype: bfloat16  # of everything that is not in FP8
margin: 0  # headroom, in powers of two
history: 1024  # steps whose largest amax sets the scale
