"""The sharding of a matmul's result, in a user's model whose mesh has explicit axes."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_sharding(
    x: jax.Array, kernel: jax.Array, contracted: int, asked: Any
) -> NamedSharding | None:
    """Shard `x @ kernel` as `asked`, or as its operands are. Return None with no explicit axes.

    A mesh axis that splits the rows of `x` does not also split the result's columns.
    """
    own = [jax.typeof(operand).sharding for operand in (x, kernel)]
    meshes = (jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in own))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return None
    if asked is not None:
        return NamedSharding(mesh, getattr(asked, "spec", asked))
    rows, columns = own[0].spec[: x.ndim - contracted], own[1].spec[contracted:]
    taken = set(jax.tree.leaves(tuple(rows)))
    free = (None if taken & set(jax.tree.leaves(axes)) else axes for axes in columns)
    return NamedSharding(mesh, PartitionSpec(*rows, *free))
