"""FP8 formats, quantization and tensor statistics."""
