"""The FP8 head and the bfloat16 reduction, against NumPy."""

import jax
import ml_dtypes
import numpy as np
import pytest

from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.models import loss
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.wide import Wide
from fp8train.tools.compare.suspects import remedy
from tests import reference
from tests.helpers import small_program
from tests.training.test_lean_step import results


@pytest.mark.parametrize("kernels", [Kernels.XLA, Kernels.INTERPRETED], ids=str)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("z_loss", [0, 0.25])
def test_the_heads_loss_and_gradients(monkeypatch, kernels, fp8, z_loss):
    monkeypatch.setattr(loss, "CHUNK", 70 * 16)  # three chunks
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(1, 40, 24))), np.float32(rng.normal(size=(24, 70)))
    targets, weights = rng.integers(70, size=(1, 40)), np.float32(rng.random((1, 40)) / 40)
    head = loss.Head(Wide(dtype="float32", fp8_head=fp8), Backend(Lowering.CPU, kernels), z_loss)
    (total, terms), (dx, dkernel) = jax.jit(jax.value_and_grad(head.total, (0, 1), has_aux=True))(
        x, kernel, targets, weights
    )

    def rounded(values, bound, dtype):
        scale = reference.scale(np.abs(bound).max(), dtype)
        return reference.rounded(values, scale, dtype) if fp8 else np.float64(values)

    xq, kq = (rounded(a, a, reference.E4M3) for a in (x[0], kernel))
    chances = np.exp(xq @ kq)
    sums = np.log(chances.sum(-1))
    chances /= chances.sum(-1, keepdims=True)
    slope = 1 + 2 * z_loss * sums[:, None]
    exact = (chances * slope - np.eye(70)[targets[0]]) * weights.T
    chunks = np.split(np.arange(40), [16, 32])  # Each has a scale of its own.
    g = np.vstack([rounded(exact[at], weights * slope[at].max(), reference.E5M2) for at in chunks])
    losses = -np.log(chances[np.arange(40), targets[0]])
    assert terms["loss"] == pytest.approx(losses @ weights[0], rel=1e-5)
    assert total == pytest.approx((losses + z_loss * sums**2) @ weights[0], rel=1e-5)
    np.testing.assert_allclose(dx[0], g @ kq.T, atol=1e-6 * slope.max())
    np.testing.assert_allclose(dkernel, xq.T @ g, atol=1e-6 * slope.max())


@pytest.mark.slow
def test_a_bf16_reduction_rounds_the_matrices_gradients_and_no_more():
    settings = ["mesh=2x1", "precision=bf16", "precision.per_layer=[{layers:0,precision:fp8}]"]
    exact, narrow = (
        small_program(*settings, f"precision.bf16_reduction={on}") for on in ("false", "true")
    )
    state = exact.init()
    want, got = results(exact, state)[1], results(narrow, state)[1]
    for name, grad in got.items():
        error = np.linalg.norm(grad - want[name]) / np.linalg.norm(want[name])
        if name == "head" or name.endswith("kernel"):
            assert (grad == grad.astype(ml_dtypes.bfloat16)).all() and 1e-3 < error < 4e-3, name
        else:
            assert error == 0, name


def test_with_no_tensor_to_blame_compare_names_them():
    precision = {"recipe": "delayed", "fp8_head": True, "bf16_reduction": False}
    assert remedy(precision, [], []) == "precision.fp8_head=false"
