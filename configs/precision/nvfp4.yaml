# NVFP4: E2M1 with an E4M3 scale for each 16 values, and a float32 one for the tensor.
recipe: nvfp4
dtype: bfloat16  # of everything that is not in FP4
stochastic: true  # rounds gradients at random
hadamard: true  # rotates the operands of the weights' gradients
square_weights: true  # blocks of 16x16 for weights; false is 1x16, for each pass anew
wide_share: 0.15  # this share of the layers, from the last, stays in dtype
