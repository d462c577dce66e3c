"""Costs a JAX function from shapes alone, by following the steps that a compiler takes.

`reading` turns a jaxpr into a `graph`, and `pruning` drops its dead code. `propagation` finds each
array's sharding, and `partition` adds the collectives. `fusion` groups what is left into kernels.
A `placement` then gives one device's share of it, `liveness` the memory, and `account` the totals.
"""
