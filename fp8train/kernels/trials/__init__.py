"""Checks and times a run's kernels on its own device, before the first step.

A `trial` tests one call. Trials run in a `child` process, and the `cache` keeps their verdicts.
From those, `choosing` decides which kernels fall back to plain JAX.
"""
