import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fp8train
from fp8train import ScaledArray, as_array, as_scaled, scalify
from fp8train.parallel.devices import local_mesh
from fp8train.scaled.interpreter import RULES
from tests import reference

TINY = 2.0**-30
X = np.float32(np.float16(np.random.default_rng(0).normal(size=(8, 4))))


def half(x):
    return as_scaled(x, dtype=jnp.float16)


def assert_close(got, want, tolerance=4e-3):
    def check(ours, theirs):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(), rtol=0)

    jax.tree.map(check, as_array(got, jnp.float32), want)


@jax.custom_vjp
def tripled_gradient(x):
    return x


tripled_gradient.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


@jax.custom_jvp
def halved_gradient(x):
    return x


halved_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 2))


def nested_scan(x):
    def outer(carry, row):
        carry, seen = lax.scan(lambda c, v: (c / 2 + v, c * v), carry, row, reverse=True)
        return carry, seen

    return lax.scan(outer, jnp.zeros((), x.dtype), x)[1]


def constrained(x):
    rows = jax.NamedSharding(local_mesh((4, 2)), jax.P("data", "model"))
    return lax.with_sharding_constraint(x * x, rows).T @ x


THROUGH = {
    "scan": nested_scan,
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x * x, lambda: x),
    "switch": lambda x: lax.switch(jnp.argmax(x[0, :3]), [jnp.abs, jnp.square, jnp.negative], x),
    "remat": jax.checkpoint(lambda x: jnp.tanh(x) * x),
    "custom derivatives": lambda x: tripled_gradient(x) * halved_gradient(x),
    "jit": jax.jit(lambda x: x @ x.T),
    "vmap": jax.vmap(lambda row: row * row.sum()),
    "convolution": lambda x: jnp.convolve(x.ravel(), x[0]),
    "dynamic slices": lambda x: lax.dynamic_update_slice(x, 5 * x[:2], (jnp.argmax(x[0]), 0)),
    "sharding": constrained,
}


@pytest.mark.parametrize("name", THROUGH)
def test_values_and_gradients_that_float16_cannot_hold(name):
    function = jax.value_and_grad(lambda x: (THROUGH[name](x) ** 2).sum())
    size = 2.0**-15
    assert_close(
        jax.jit(scalify(function, strict=True))(half(X * size)), jax.jit(function)(X * size)
    )


def test_while_also_under_vmap():
    def grow(x):
        return lax.while_loop(
            lambda c: jnp.abs(c[0]).sum() < 64 * jnp.abs(x[0]),
            lambda c: (2 * c[0], c[1] + 1),
            (x, 0),
        )

    for function, x in ((grow, X[0]), (jax.vmap(grow), X)):
        assert_close(scalify(function, strict=True)(half(x * TINY)), function(x * TINY))


def test_a_long_loop_does_not_drift():
    def steady(x):
        return lax.fori_loop(0, 300, lambda _, x: x * 1.25 * 1.25 * 0.64, x)

    assert_close(scalify(steady)(as_scaled(X)), X, 1e-4)


def test_remat_still_recomputes():
    gradient = scalify(jax.grad(lambda x: jax.checkpoint(jnp.sin)(x).sum()))
    assert "optimization_barrier" in str(jax.make_jaxpr(gradient)(as_scaled(X)))


def test_grad_from_outside_keeps_custom_derivatives():
    def function(x, w):
        return (tripled_gradient(x * x) * w).sum(), jnp.argmax(x)

    def outside(x, w):
        value, index = scalify(lambda x: function(x, w))(as_scaled(x))
        return as_array(value), index

    want = jax.grad(function, (0, 1), has_aux=True)(X * 1e3, X)
    assert_close(jax.jit(jax.grad(outside, (0, 1), has_aux=True))(X * 1e3, X), want, 1e-6)
    assert_close(jax.grad(scalify(function), (0, 1), has_aux=True)(X * 1e3, X), want, 1e-6)


def test_vmap_from_outside():
    square = scalify(lambda row: row * row)
    shared = jax.vmap(square, in_axes=(ScaledArray(0, None),))(half(X * TINY))
    assert_close(shared, (X * TINY) ** 2)
    sizes = 2.0 ** -np.float32(5 * np.arange(8))[:, None]
    own = jax.vmap(square)(jax.vmap(half)(X * sizes))
    assert_close(as_array(own, jnp.float32) / sizes**2, X**2)
    assert_close(scalify(jnp.sum)(own), ((X * sizes) ** 2).sum())


@pytest.mark.parametrize(
    ("function", "rounding", "scale"),
    [
        (lambda a, b: a + b, "down", 8),
        (lambda a, b: a * b, "down", 2),
        (lambda a, b: a / b, "down", 32),
        (lambda a, b: a.T @ b, "down", 4),  # √8 = 2.83
        (lambda a, b: a.T @ b, "up", 8),
        (lambda a, b: a.sum(1), "down", 16),
        (lambda a, b: jax.nn.relu(b), "down", 0.25),
        (lambda a, b: jnp.exp(a), "down", 1),
        (lambda a, b: a[:, :1] * lax.rsqrt((b * b).mean(1, keepdims=True)), "down", 32),
    ],
)
def test_scales_come_from_the_operations(function, rounding, scale):
    transformed = scalify(function, rounding=rounding, scale_dtype=jnp.float8_e8m0fnu)
    result = transformed(ScaledArray(X, 8.0), ScaledArray(X, 0.25))
    assert (float(result.scale), result.scale.dtype) == (scale, jnp.float8_e8m0fnu)


def test_a_primitive_with_no_rule_is_right_listed_refused_or_given_one(monkeypatch):
    def products(x):
        return jnp.prod(x, axis=1)

    x, want = half(X * 2.0**-20), np.prod(X * 2.0**-20, axis=1)
    assert_close(scalify(products)(x), want)
    ((primitive, source),) = scalify(products).fallbacks(x)
    assert (primitive, "test_transform.py" in source) == ("reduce_prod", True)
    with pytest.raises(NotImplementedError, match="no rule for reduce_prod"):
        scalify(products, strict=True)(x)

    monkeypatch.setitem(RULES, "reduce_prod", None)  # So that the rule goes after the test.
    fp8train.register_scalify_rule(
        "reduce_prod", lambda x, axes: ScaledArray(x.data.prod(axes), x.scale ** x.shape[axes[0]])
    )
    assert_close(scalify(products, strict=True)(x), want)


def test_as_scaled_keeps_values_and_other_leaves():
    tree = as_scaled({"x": X, "n": np.arange(3), "name": "a"}, scale=6.0, rounding="nearest")
    assert (tree["x"].scale, tree["name"], tree["n"].dtype.kind) == (8, "a", "i")
    np.testing.assert_array_equal(as_array(tree)["x"], X)
    np.testing.assert_array_equal(ScaledArray(X, 3.0), 3 * X)
    cast = fp8train.cast_tree(tree, jnp.float16)["x"]
    assert (cast.dtype, cast.scale) == (jnp.float16, 8)


@pytest.mark.parametrize("scale", [0, -2.0, np.inf, np.nan, np.ones(2)])
def test_a_bad_scale_is_refused(scale):
    for make in (ScaledArray, as_scaled):
        with pytest.raises(ValueError, match="a scale must be"):
            make(X, scale)


def test_rounding_acts_on_the_data_of_one_pass_also_under_grad():
    def loss(x, g):
        x = fp8train.round_forward(x, jnp.float8_e4m3fn)
        return (fp8train.round_backward(x, jnp.float8_e5m2) * g).sum()

    gradient = jax.grad(loss, (0, 1))
    dx, dg = jax.jit(scalify(gradient))(ScaledArray(X, TINY), ScaledArray(X, 2.0**30))
    np.testing.assert_array_equal(dx, reference.rounded(X, 1, reference.E5M2) * 2.0**30)
    np.testing.assert_array_equal(dg, reference.rounded(X, 1, reference.E4M3) * TINY)


@pytest.mark.parametrize(("norm", "scale"), [("l2", 16), ("max", 32)])
def test_rescaling_takes_the_scale_from_the_data_on_either_pass(norm, scale):
    x = ScaledArray(np.float16([40, 0, 0, 0]), 1.0)
    forward = scalify(lambda x: fp8train.rescale_forward(x, norm))(x)
    backward = scalify(jax.grad(lambda w, x: fp8train.rescale_backward(w, norm) @ x))(x, x)
    for result in (forward, backward):
        assert result.scale == scale
        np.testing.assert_array_equal(result, x)


def test_looking_inside_compiled_code(capsys):
    def look(x):
        fp8train.print_stats("x {0}", 4 * x)
        return fp8train.data_and_scale(4 * x)

    data, scale = as_array(jax.jit(scalify(look))(ScaledArray(np.float32([1, 3]), 8.0)))
    jax.effects_barrier()
    assert (data.tolist(), scale) == ([1, 3], 32)
    assert capsys.readouterr().out == "x {0}: data mean 2, std 1, range 1 to 3; scale 32\n"


def test_gradients_that_underflow_in_float16_learn_under_scalify():
    """With inputs of 1e-4, each gradient is about 1e-8. The least that float16 holds is 6e-8."""
    rng = np.random.default_rng(0)
    x, target = np.float16(rng.normal(size=(256, 4)) * 1e-4), np.float16([1, -1, 0.5, 0.25])

    def step(w, x):
        gradient = jax.grad(lambda w: jnp.mean((x @ (w - target)) ** 2))(w)
        return w - (2.5e7 * gradient.astype(jnp.float32)).astype(w.dtype)

    def error(step, w, x):
        for _ in range(20):
            w = step(w, x)
        return np.abs(np.asarray(w) - target).max()

    start = np.zeros(4, np.float16)
    assert error(jax.jit(step), start, x) == 1
    assert error(jax.jit(scalify(step)), *as_scaled([start, x])) < 0.01
