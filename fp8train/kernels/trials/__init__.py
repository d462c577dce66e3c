"""The card chooses a run's kernels.

A `trial` checks and times one call. Trials run in a `child` process, and the `record` keeps their
verdicts. From those, `choosing` decides which kernels give way.
"""
