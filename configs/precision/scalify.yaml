# Scale propagation: the whole step carries data times a power of two.
recipe: scalify
dtype: float16  # of everything that is not in FP8
weights: float16  # the master weights; small learning rates need float32
moments: float16  # the optimizer's state
rounding: down  # how a scale becomes a power of two: down, nearest or up
scale_dtype: float32  # or bfloat16, float8_e8m0fnu
