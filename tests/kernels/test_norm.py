import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fp8train
from fp8train.parallel.devices import local_mesh

pallas = functools.partial(fp8train.rms_norm, kernel="pallas")


def arrays(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=size).astype(jnp.dtype(dtype)) for size in (shape, shape[-1:], shape)]


def on_paper(x, weight, g):
    """The result and both gradients, in float64."""
    x, weight, g = (np.asarray(array, np.float64) for array in (x, weight, g))
    rms = np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)
    unit = x / rms
    dx = (g * weight - unit * (g * weight * unit).mean(-1, keepdims=True)) / rms
    return unit * weight, dx, (g * unit).reshape(-1, x.shape[-1]).sum(0)


def both_passes(norm):
    def run(x, weight, g):
        y, pullback = jax.vjp(norm, x, weight)
        return y, *pullback(g)

    return jax.jit(run)


def assert_right(norm, inputs, tolerance=1e-5):
    """Returns the compiled program."""
    compiled = both_passes(norm).lower(*inputs).compile()
    for got, want in zip(compiled(*inputs), on_paper(*inputs), strict=True):
        assert got.dtype == inputs[0].dtype
        np.testing.assert_allclose(np.float64(got), want, rtol=tolerance, atol=tolerance)
    return compiled


@pytest.mark.parametrize("shape", [(4,), (3, 7, 1100), (2, 8192)])
def test_values_and_gradients(shape):
    assert_right(pallas, arrays(shape))


@pytest.mark.parametrize(
    ("dtype", "products", "tolerance"),
    [("bfloat16", "float32", 4e-3), ("float16", "float32", 5e-4), ("bfloat16", "float16", 2e-2)],
)
@pytest.mark.parametrize("kernel", ["pallas", "xla"])
def test_narrow_types_and_settings(kernel, dtype, products, tolerance):
    norm = functools.partial(fp8train.rms_norm, kernel=kernel, block_rows=2, product_dtype=products)
    assert_right(norm, arrays((5, 200), dtype), tolerance)


UNDER = {
    "vmap": jax.vmap(pallas, (0, None)),
    "vmap of weights": lambda x, w: jax.vmap(pallas)(x, jnp.broadcast_to(w, (len(x), len(w)))),
    "scan": lambda x, w: jax.lax.map(lambda rows: pallas(rows, w), x),
    "remat": jax.checkpoint(pallas),
    "shard_map": lambda x, w: jax.shard_map(
        pallas, mesh=local_mesh((4, 1)), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")
    )(x, w),
}


@pytest.mark.parametrize("name", UNDER)
def test_under_other_transformations(name):
    assert_right(UNDER[name], arrays((4, 3, 20)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_no_row_is_gathered(kind):
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(kind, kind))
    with jax.set_mesh(mesh):
        inputs = jax.device_put(arrays((8, 6, 20)), [jax.P("a", "b"), jax.P(), jax.P("a", "b")])
        hlo = assert_right(pallas, inputs).as_text()
    assert "all-reduce" in hlo
    assert "all-gather" not in hlo


def test_bad_input():
    x, weight, _ = arrays((3, 8))
    with pytest.raises(ValueError, match=r"weight has shape \(4,\)"):
        pallas(x, weight[:4])
    with pytest.raises(TypeError, match="x is int32"):
        pallas(x.astype(jnp.int32), weight)
    with pytest.raises(ValueError, match="block_rows=0"):
        pallas(x, weight, block_rows=0)
    with pytest.raises(ValueError, match="Did you mean pallas"):
        fp8train.rms_norm(x, weight, kernel="palas")
