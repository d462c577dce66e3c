# Blockwise scaling: E4M3 with a power-of-two scale for each 1x128 tile; 128x128 for weights.
recipe: block
dtype: bfloat16  # of everything that is not in FP8
