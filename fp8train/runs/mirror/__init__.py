"""A run's copy in an object store: how it is written, restored and read. Needs no JAX."""
