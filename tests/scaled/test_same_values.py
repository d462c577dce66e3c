"""A scalified function, and its gradient, give the values of the plain one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from fp8train import as_array, as_scaled, scalify

CAUSAL = np.tri(8, dtype=bool)


def guarded_logsumexp(x):
    top = jnp.max(x, axis=-1, keepdims=True)
    top = lax.stop_gradient(jnp.where(jnp.isfinite(top), top, 0))
    return jnp.log(jnp.exp(x - top).sum(-1, keepdims=True)) + top


# Each maps the running 8 x 8 tensor, and a second input, to the next.
STEPS = {
    "add": jnp.add,
    "subtract": lambda x, y: x - 3 * y,
    "multiply": jnp.multiply,
    "divide": lambda x, y: x / (jnp.abs(y) + jnp.abs(y).mean()),
    "matmul": jnp.matmul,
    "einsum": lambda x, y: jnp.einsum("ij,kj->ki", x, y),
    "offset": lambda x, y: 1 - x / 7,
    "relu": lambda x, y: nn.relu(x),
    "leaky_relu": lambda x, y: nn.leaky_relu(x),
    "gelu": lambda x, y: nn.gelu(x),
    "silu": lambda x, y: nn.silu(x),
    "softplus": lambda x, y: nn.softplus(x),
    "sigmoid": lambda x, y: nn.sigmoid(x),
    "tanh": lambda x, y: jnp.tanh(x),
    "softmax": lambda x, y: nn.softmax(x),
    "log_softmax": lambda x, y: nn.log_softmax(x),
    "masked softmax": lambda x, y: nn.softmax(jnp.where(CAUSAL, x, -jnp.inf)),
    "logsumexp": lambda x, y: y + guarded_logsumexp(jnp.where(CAUSAL, x, -jnp.inf)),
    "standardize": lambda x, y: nn.standardize(x),
    "rms norm": lambda x, y: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6),
    "log": lambda x, y: jnp.log1p(jnp.abs(x)),
    "square": lambda x, y: x**2,
    "maximum": jnp.maximum,
    "clip": lambda x, y: jnp.clip(x, -1, 1),
    "where": lambda x, y: jnp.where(x > y, x, y.T),
    "cumsum": lambda x, y: jnp.cumsum(x, axis=0),
    "centre": lambda x, y: x - x.mean(0) + y.max(1),
    "concatenate": lambda x, y: jnp.concatenate([x[:3], y[:4], jnp.zeros_like(x[:1])]),
    "pad": lambda x, y: jnp.pad(x[1:, ::-1], ((0, 1), (0, 0))),
    "sort": lambda x, y: jnp.sort(x),
    "gather": lambda x, y: x[np.array([0, 0, 7, 3, 2, 2, 5, 1])],
    "scatter": lambda x, y: x.at[np.array([1, 1, 4])].add(y[:3]).at[0].set(y[7]),
}


def inputs(rng, exponents, dtype):
    values = [np.float32(rng.normal(size=(8, 8))).astype(dtype) for _ in exponents]
    return [np.float32(x) * np.float32(2.0**e) for x, e in zip(values, exponents, strict=True)]


def with_gradients(names, weights):
    def function(x, y):
        def chain(x, y):
            return functools.reduce(lambda x, name: STEPS[name](x, y), names, x)

        result, pullback = jax.vjp(chain, x, y)
        return result, *pullback(weights.astype(result.dtype))

    return function


def assert_close(got, want, tolerance, message, least=1e-25):
    for ours, theirs in zip(as_array(got, jnp.float32), want, strict=True):
        bound = tolerance * max(np.abs(theirs).max(), least)
        np.testing.assert_allclose(ours, theirs, atol=bound, rtol=0, err_msg=message)


@pytest.mark.parametrize("seed", range(-(-len(STEPS) // 2)))
def test_random_compositions_in_float32(seed):
    """Each starts with two steps of its own, so that together they take every step."""
    rng = np.random.default_rng(seed)
    names = [*list(STEPS)[2 * seed :][:2], *rng.choice(list(STEPS), 2)]
    function = with_gradients(names, np.float32(rng.normal(size=(8, 8))))
    rounding = ("down", "nearest", "up")[seed % 3]
    plain, scaled = jax.jit(function), jax.jit(scalify(function, rounding=rounding, strict=True))
    compared = 0
    for exponents in [(-20, -20), (0, 0), (20, 20), *rng.integers(-20, 21, (8, 2))]:
        args = inputs(rng, exponents, np.float32)
        want = plain(*args)
        with jax.enable_x64():
            exact = jax.device_get(plain(*map(np.float64, args)))
        for ours, theirs, truth in zip(scaled(*as_scaled(args)), want, exact, strict=True):
            # Where plain float32 overflows, or cancels down to noise, it is no reference.
            if np.abs(np.asarray(theirs) - truth).max() <= 1e-3 * np.abs(truth).max() + 1e-30:
                assert_close([ours], [theirs], 1e-5, f"{names} at {exponents}")
                compared += 1
    assert compared >= 11  # of 33


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"standardize", "rms norm"}))
def test_float16_data_give_float32s_values_far_outside_float16s_range(name):
    rng = np.random.default_rng(0)
    function = with_gradients([name], np.float16(rng.normal(size=(8, 8))))
    plain, scaled = jax.jit(function), jax.jit(scalify(function, strict=True))
    # GELU cubes its input: at 2^10 that one tensor spans more than float16 does, under any scale.
    for exponent in (-20, -10, 0, 3 if name == "gelu" else 10, 20):
        args = inputs(rng, (exponent, exponent), np.float16)
        got = scaled(*as_scaled(args, dtype=jnp.float16))
        assert all(x.dtype == jnp.float16 for x in got)
        # Where these saturate, their slope is a difference from 1, and has the rounding of 1.
        least = 1 if name in ("tanh", "sigmoid", "softmax") and exponent > 0 else 0
        assert_close(got, plain(*args), 5e-3, f"at {exponent}", least)


MASKS = {
    "-inf": lambda x, keep: jnp.where(keep, x, -jnp.inf),
    "-1e4": lambda x, keep: jnp.where(keep, x, -1e4),
    "lowest": lambda x, keep: jnp.where(keep, x, jnp.finfo(x.dtype).min),
    "added -inf": lambda x, keep: x + jnp.where(keep, 0, -jnp.inf).astype(x.dtype),
    "added lowest": lambda x, keep: x + (1 - keep.astype(x.dtype)) * jnp.finfo(x.dtype).min,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 3e-3)])
def test_a_masked_softmax_as_users_write_it(mask, dtype, tolerance):
    scaled = jax.jit(scalify(lambda x, keep: nn.softmax(MASKS[mask](x, keep)), strict=True))
    for exponent in (-20, 0, 3):
        (x,) = inputs(np.random.default_rng(0), [exponent], dtype)
        weights = np.exp(np.float64(x)) * CAUSAL
        got = scaled(as_scaled(x, dtype=dtype), CAUSAL)
        np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True), atol=tolerance)


@pytest.mark.parametrize("logsumexp", [guarded_logsumexp, lambda x: nn.logsumexp(x, -1)])
def test_a_row_that_is_all_masked_has_a_logsumexp_of_minus_infinity(logsumexp):
    x = np.float32([[-np.inf, -np.inf], [0.0, 0.0]])
    got = scalify(logsumexp, strict=True)(as_scaled(x, dtype=jnp.float16))
    np.testing.assert_allclose(np.ravel(got), [-np.inf, np.log(2)], rtol=1e-3)


def test_zeros_and_infinities_fit_any_scale():
    tiny = as_scaled(np.float32([3, 5]) * 2.0**-60, dtype=jnp.float16)
    zeros, infinite = as_scaled([np.zeros(2, np.float16), np.float16([0, np.inf])])
    got = scalify(lambda x, a, b, c: x + a + b + c + jnp.zeros_like(x))(
        tiny, zeros, infinite, np.zeros(2, np.float16)
    )
    np.testing.assert_array_equal(got, [3 * 2.0**-60, np.inf])
