"""Pallas kernels for Mosaic GPU, each beside its plain-JAX reference."""
