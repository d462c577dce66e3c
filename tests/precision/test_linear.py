import runpy

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import fp8train
from fp8train.kernels.lowering import Lowering
from fp8train.precision.backend import Backend
from tests import reference
from tests.helpers import ROOT


def three_matmuls(layer, x, g):
    def run(layer, x):
        y, pullback = jax.vjp(lambda layer, x: layer(x), layer, x)
        dlayer, dx = pullback(g.astype(y.dtype))
        return y, dx, dlayer.kernel[...]

    return [np.asarray(result, np.float64) for result in jax.jit(run)(layer, x)]


@pytest.mark.parametrize("lowering", Lowering)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(32, 64, 48), (5, 37, 3)])
def test_all_three_matmuls_take_fp8_operands(strict, lowering, rows, inputs, outputs):
    recipe = fp8train.DelayedScaling(dtype="float32")
    layer = fp8train.Linear(
        inputs, outputs, recipe=recipe, backend=Backend(lowering), rngs=nnx.Rngs(0)
    )
    scales = np.float32([150.0, 700.0, 3e7])  # The first clips the largest inputs.
    layer.scales["scale"][...] = jnp.asarray(scales)
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(rows, inputs)) * 2)
    g = np.float32(rng.normal(size=(rows, outputs)) * 1e-4)

    xq, wq, gq = map(reference.rounded, (x, layer.kernel[...], g), scales, reference.FORMATS)
    for got, want in zip(three_matmuls(layer, x, g), (xq @ wq, gq @ wq.T, xq.T @ gq), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-6 * np.abs(want).max())


@pytest.mark.parametrize("lowering", [Lowering.CPU, Lowering.NATIVE])
def test_scales_that_bfloat16_cannot_hold_leave_no_bias(lowering):
    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float64)

    def bias(got, want):
        return (got * want).sum() / (want * want).sum() - 1

    layer = fp8train.Linear(256, 256, backend=Backend(lowering), rngs=nnx.Rngs(0))
    scales = np.float32([64, 512, 2**24]) / np.float32(1 + 2**-8)
    layer.scales["scale"][...] = jnp.asarray(scales)
    x, g = np.random.default_rng(0).normal(size=(2, 256, 256)) * [[[1]], [[1e-4]]]
    x, g = x.astype(ml_dtypes.bfloat16), g.astype(ml_dtypes.bfloat16)
    xq, wq, gq = map(reference.rounded, (x, layer.kernel[...], g), scales, reference.FORMATS)
    exact, pairs = (xq @ wq, gq @ wq.T, xq.T @ gq), scales[[[0, 1], [2, 1], [0, 2]]]
    for got, want, (a, b) in zip(three_matmuls(layer, x, g), exact, pairs, strict=True):
        # The bar: the raw product in bfloat16, scaled in float32 and rounded again.
        bar = rounded(rounded(want * a * b) / (a * b))
        assert abs(bias(got, want)) < abs(bias(bar, want)) + 2e-5 < 2**-8 / 4
        assert np.linalg.norm(got - want) < 1.001 * np.linalg.norm(bar - want)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_wide_recipe_rounds_operands_to_its_type_and_no_further(strict, dtype):
    layer = fp8train.Linear(
        24, 8, recipe=fp8train.Wide(dtype=np.dtype(dtype).name), rngs=nnx.Rngs(0)
    )
    rng = np.random.default_rng(0)
    x, g = np.float32(rng.normal(size=(16, 24))), np.float32(rng.normal(size=(16, 8)))
    want = x.astype(dtype).astype(np.float64).T @ g.astype(dtype).astype(np.float64)
    np.testing.assert_allclose(three_matmuls(layer, x, g)[2], want, atol=1e-5)


def test_several_axes_and_a_bias(strict):
    wide = fp8train.Wide(dtype="float32")
    layer = fp8train.Linear((3, 4), (2, 5), use_bias=True, recipe=wide, rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.arange(10.0).reshape(2, 5)
    x = np.float32(np.random.default_rng(0).normal(size=(6, 7, 3, 4)))
    want = np.einsum("abij,ijkl->abkl", x, layer.kernel[...]) + np.asarray(layer.bias[...])
    np.testing.assert_allclose(layer(x), want, atol=1e-5)


def test_a_wrong_shape_or_setting_is_named():
    with pytest.raises(ValueError, match=r"\(2, 5\) must end in \(4,\)"):
        fp8train.Linear(4, 4, rngs=nnx.Rngs(0))(jnp.ones((2, 5)))
    with pytest.raises(ValueError, match="history=0"):
        fp8train.DelayedScaling(history=0)


def test_the_example_learns_and_sets_its_scales():
    example = runpy.run_path(str(ROOT / "examples/own_model.py"))
    assert example["loss"] < 0.03  # The best straight line leaves 0.064.
    assert (example["model"].up.scale_state()["scale"] > 0).all()
