import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fp8train.sharding.devices import local_mesh
from fp8train.training.checkpoint.checksum import checksum

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
jitted = jax.jit(checksum)


@given(st.integers(0, X.size - 1), st.integers(0, 31))
def test_any_flipped_bit_changes_it(index, bit):
    flipped = X.copy()
    flipped.view(np.uint32).flat[index] ^= np.uint32(1 << bit)
    assert jitted(flipped) != jitted(X)


def test_order_matters_and_the_mesh_does_not():
    assert jitted(X[::-1]) != jitted(X)
    spread = jax.NamedSharding(local_mesh((4, 2)), jax.P("data", "model"))
    assert jitted(jax.device_put(X, spread)) == jitted(X)
