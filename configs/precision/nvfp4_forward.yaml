# NVFP4 in the forward pass, with weights rounded as they will be served. MXFP8 in the backward pass.
recipe: nvfp4_forward
dtype: bfloat16  # of everything that is not quantized
four_over_six: true  # a block of weights puts its largest value at 4 or 6, whichever errs less
wide_share: 0.15  # this share of the layers, from the last, runs in MXFP8
