"""Checks and times a run's kernels on its own device, before the first step.

A `trial` tests one call. Trials run in a `child` process. `choosing` keeps their verdicts on disk,
and decides which kernels fall back to plain JAX.
"""
