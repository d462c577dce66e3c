"""FP8 in NumPy and `ml_dtypes`, sharing no code with the product."""

import math

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FORMATS = (E4M3, E4M3, E5M2)  # input, weight, gradient


def largest(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


def binned(amax):
    """Rounded up to four significant bits."""
    fraction, exponent = math.frexp(float(amax))
    return np.float32(math.ldexp(math.ceil(fraction * 16) / 16, exponent))


def scale(amax, dtype, margin=0):
    return largest(dtype) / np.float32(amax) / np.float32(2**margin)


def quantized(x, multiplier, dtype):
    with np.errstate(over="ignore"):
        scaled = np.asarray(x, np.float32) * np.float32(multiplier)
    return np.clip(scaled, -largest(dtype), largest(dtype)).astype(dtype)


def rounded(x, multiplier, dtype):
    """What is left of `x` after a trip through FP8."""
    return quantized(x, multiplier, dtype).astype(np.float64) / np.float64(multiplier)


def tile_scales(x, height, width):
    """For each element of a matrix, the largest power of two under which its tile fits E4M3."""
    scales = np.ones(x.shape, np.float32)
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            tile = np.s_[row : row + height, column : column + width]
            if amax := float(np.abs(x[tile]).max()):
                scales[tile] = 2.0 ** math.floor(math.log2(float(largest(E4M3)) / amax))
    return scales
