# Current scaling: each tensor's scale comes from its own amax, with no state.
recipe: current
dtype: bfloat16  # of everything that is not in FP8
margin: 0  # headroom, in powers of two
