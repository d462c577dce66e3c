# Everything in float32, with no TF32 on a GPU: the reference.
recipe: wide
dtype: float32
