# bfloat16 activations and matmuls; float32 weights, moments and loss.
recipe: wide
dtype: bfloat16
