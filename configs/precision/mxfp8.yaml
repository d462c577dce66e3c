# MXFP8: E4M3 with a power-of-two scale for each 32 elements along the contracted axis.
recipe: mx
dtype: bfloat16  # of everything that is not in FP8
