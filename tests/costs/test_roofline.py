"""`roofline` on one device, against counts done on paper."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive

import fp8train
from fp8train import Cost, roofline, roofline_and_grad
from fp8train.costs.rules import USER_RULES

N = 256
DOT = 2 * N**3
MATRIX = 4 * N * N


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


X = array(N, N)


def cost(function, *shapes, **options):
    return roofline(function, **options)(*shapes or (X, X))[1]


def repeat(step, x, length):
    return lax.scan(lambda x, _: (step(x), None), x, length=length)[0]


@settings(max_examples=20)
@given(st.tuples(*[st.integers(1, 5000)] * 4))
def test_a_batched_matmul(sizes):
    b, m, k, n = sizes
    shape, found = roofline(jnp.matmul)(array(b, m, k), array(b, k, n))
    assert shape.shape == (b, m, n)
    assert found.flops == 2 * b * m * k * n
    assert found.hbm_bytes == found.peak_hbm_bytes == 4 * b * (m * k + k * n + m * n)


def test_matmuls_by_experts_and_with_block_scales():
    def experts(x, w, sizes):
        return jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)[1](x)

    found = cost(experts, array(N, N), array(4, N, N), array(4, dtype="int32"))
    assert found.matmul_flops == {"float32": 2 * DOT}
    values = array(1, N, N, dtype="float8_e4m3fn")
    scales = array(1, N, N // 32, dtype="float8_e8m0fnu")
    found = cost(jax.nn.scaled_matmul, values, values, scales, scales)
    assert found.matmul_flops == {"float8_e4m3fn": DOT}
    assert cost(lax.scaled_dot, *[array(N, N, dtype="bfloat16")] * 2).flops == DOT


def test_flops_by_operand_type():
    def mixed(narrow, wide):
        y = lax.dot(narrow, narrow, preferred_element_type=jnp.bfloat16)
        return jnp.exp((y @ wide).astype(jnp.float32))

    found = cost(mixed, array(N, N, dtype="float8_e4m3fn"), array(N, N, dtype="bfloat16"))
    assert found.matmul_flops == {"float8_e4m3fn": DOT, "bfloat16": DOT}
    assert found.flops_by_dtype == {**found.matmul_flops, "float32": N * N}
    assert found.flops == 2 * DOT + N * N


@pytest.mark.parametrize(
    ("options", "channels", "side"),
    [
        ({"window_strides": (1, 1), "padding": "VALID"}, 16, 30),
        ({"window_strides": (2, 2), "padding": "SAME"}, 16, 16),
        ({"window_strides": (1, 1), "padding": "VALID", "rhs_dilation": (2, 2)}, 16, 28),
        ({"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 4}, 4, 32),
    ],
)
def test_convolutions(options, channels, side):
    convolve = functools.partial(lax.conv_general_dilated, **options)
    found = cost(convolve, array(8, 16, 32, 32), array(64, channels, 3, 3))
    assert found.flops == 2 * (8 * 64 * side * side) * (channels * 3 * 3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_backward_is_twice_its_forward(stride):
    convolve = functools.partial(lax.conv, window_strides=(stride, stride), padding="SAME")
    _, forward, backward = roofline_and_grad(convolve)(array(8, 16, 32, 32), array(64, 16, 3, 3))
    assert backward.flops == 2 * forward.flops


@settings(max_examples=10)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=3))
def test_nested_scans_count_their_lengths(lengths):
    def nested(x, w):
        step = w.__matmul__
        for length in lengths:
            step = functools.partial(repeat, step, length=length)
        return step(x)

    runs = functools.reduce(int.__mul__, lengths)
    found = cost(nested)
    assert (found.flops, found.hbm_bytes) == (runs * DOT, runs * 3 * MATRIX)


def test_a_scan_holds_what_it_stacks_but_its_temporaries_once():
    def layers(x, ws):
        return lax.scan(lambda x, w: ((kept := x @ w) @ w @ w, kept), x, ws)

    # The arguments, the stack, the carry, and the product between the last two matmuls.
    assert cost(layers, X, array(10, N, N)).peak_hbm_bytes == (11 + 10 + 1 + 1) * MATRIX


def test_cond_takes_its_dearest_branch():
    def choose(which, x):
        return lax.switch(which, [jnp.sin, lambda x: x @ x @ x, lambda x: x @ x], x)

    assert cost(choose, array(dtype="int32"), X).matmul_flops == {"float32": 2 * DOT}


def test_while_takes_a_stated_trip_count():
    def iterate(x, w):
        def loop(x):
            return lax.while_loop(lambda x: x[0, 0] > 0, w.__matmul__, x)

        return jax.named_scope("late")(loop)(jax.named_scope("early")(loop)(x))

    def dots(**options):
        found = cost(iterate, **options)
        return found.matmul_flops["float32"] // DOT, set(found.uncosted)

    assert dots(trips=7) == (14, set())
    assert dots(trips={"early": 3, "late": 10}) == (13, set())
    assert dots(trips={"early": 3}) == (4, {"while"})
    with pytest.raises(ValueError, match="trips=-1 cannot work"):
        dots(trips=-1)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(("wrap", "extra"), [(lambda f: f, 0), (jax.checkpoint, 1)])
def test_remat_pays_for_the_forward_pass_again(wrap, extra, scanned):
    layer = wrap(lambda x, w: jnp.tanh(x @ w))

    def network(x, ws):
        if scanned:
            return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]
        return functools.reduce(layer, list(ws), x)

    _, forward, backward = roofline_and_grad(network)(X, array(6, N, N))
    assert forward.matmul_flops == {"float32": 6 * DOT}
    assert backward.matmul_flops == {"float32": 6 * (2 + extra) * DOT}


def test_remat_saves_memory():
    def peak(wrap):
        layer = wrap(lambda x, w: jnp.sin(jnp.sin(x @ w) @ w))
        loss = lambda w, x: repeat(lambda x: layer(x, w), x, 100).sum()  # noqa: E731
        return cost(jax.grad(loss)).peak_hbm_bytes / MATRIX

    # Each layer keeps two cosines and two inputs; or under remat, one input.
    assert peak(lambda f: f) == pytest.approx(400, abs=10)
    assert peak(jax.checkpoint) == pytest.approx(100, abs=10)


def test_a_custom_derivative_is_costed_as_written():
    dear = jax.custom_vjp(lambda x, w: x @ w)
    dear.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w @ w @ w, g @ g))
    _, forward, backward = roofline_and_grad(dear)(X, X)
    assert (forward.flops, backward.flops) == (DOT, 4 * DOT)
    assert roofline_and_grad(dear, argnums=1)(X, X)[2].flops == DOT


def test_dead_code_is_free_in_loops_too():
    def wasteful(x, w):
        def body(carry, _):
            kept, feeder, unread = carry
            return (kept @ feeder, feeder @ w, unread @ w), jax.jit(lambda y: y @ y)(kept)

        _ = x @ x
        return lax.scan(body, (x, x, x), length=5)[0][0]

    assert cost(wasteful).flops == 5 * 2 * DOT


def test_fusion_moves_each_array_once():
    found = cost(lambda x, y: jnp.exp(x * y) + x)
    assert found.hbm_bytes == found.peak_hbm_bytes == 3 * MATRIX
    assert found.unfused_hbm_bytes == (3 + 2 + 3) * MATRIX
    assert cost(lambda x: (x.max(), x.sum(), x + 1), X).hbm_bytes == 2 * MATRIX + 8
    assert cost(lambda x: x[:16] * 2, X).hbm_bytes == 2 * 4 * 16 * N
    assert cost(lambda x, w: x @ w.T).hbm_bytes == 3 * MATRIX


def test_a_donated_buffer_counts_once():
    def update(w, g):
        return w - 0.1 * g

    assert cost(update).peak_hbm_bytes == 3 * MATRIX
    assert cost(update, donate_argnums=0).peak_hbm_bytes == 2 * MATRIX
    assert cost(jax.jit(update, donate_argnums=0)).peak_hbm_bytes == 2 * MATRIX
    # A matmul cannot write over what it is still reading.
    assert cost(jnp.matmul, donate_argnums=0).peak_hbm_bytes == 3 * MATRIX


def test_a_write_into_a_donated_cache_moves_only_its_row():
    found = cost(
        lambda cache, row: lax.dynamic_update_slice(cache, row, (3, 0)),
        *(X, array(1, N)),
        donate_argnums=0,
    )
    assert (found.hbm_bytes, found.peak_hbm_bytes) == (2 * 4 * N, MATRIX + 4 * N)


def test_an_operand_on_chip_is_not_read_and_computes_the_same():
    def marked(x, w):
        return x @ fp8train.on_chip(w).T

    assert cost(marked).hbm_bytes == 2 * MATRIX
    x = jnp.arange(4.0).reshape(2, 2)
    assert (jax.grad(lambda w: marked(x, w).sum())(x) == jnp.array([[2, 4], [2, 4]])).all()


def test_a_primitive_with_no_rule_is_listed_until_it_has_one():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x, *, order: x)

    def twice(x):
        return repeat(functools.partial(mystery.bind, order=3), x, 2)

    found = cost(twice, X)
    assert (found.uncosted, found.hbm_bytes) == ({"mystery"}, 2 * 2 * MATRIX)
    try:
        rule = lambda x, order: Cost(flops=x.shape[0] ** order, hbm_bytes=7)  # noqa: E731
        fp8train.register_roofline_rule(mystery, rule)
        found = cost(twice, X)
        assert (found.uncosted, found.flops, found.hbm_bytes) == (set(), 2 * N**3, 14)
        fp8train.register_roofline_rule("mystery", lambda x, order: 5)
        with pytest.raises(TypeError, match="the rule for mystery returned 5"):
            cost(twice, X)
    finally:
        del USER_RULES["mystery"]


def test_a_pallas_matmul_fetches_each_block_as_often_as_its_index_changes():
    def body(a, b, out):
        out[...] = a[...] @ b[...]

    blocks = {
        "grid": (4, 2),
        "in_specs": [
            pl.BlockSpec((N // 4, N), lambda i, j: (i, 0)),
            pl.BlockSpec((N, N // 2), lambda i, j: (0, j)),
        ],
        "out_specs": pl.BlockSpec((N // 4, N // 2), lambda i, j: (i, j)),
    }
    found = cost(pl.pallas_call(body, X, **blocks))
    assert (found.matmul_flops, found.uncosted) == ({"float32": DOT}, set())
    assert found.hbm_bytes == (1 + 4 + 1) * MATRIX
    estimate = pl.CostEstimate(flops=11, transcendentals=0, bytes_accessed=13)
    found = cost(pl.pallas_call(body, X, **blocks, cost_estimate=estimate))
    assert (found.flops, found.hbm_bytes) == (11, 13)


@pytest.mark.parametrize("interpret", [False, True])
def test_our_norm_kernel(interpret):
    from fp8train.kernels.norm import NormKernels

    rows, width = 1000, 2048
    shapes = (array(rows, width, dtype="bfloat16"), array(width))
    found = cost(NormKernels(1e-5, interpret).forward, *shapes)
    assert found.uncosted == set()
    assert found.hbm_bytes == 2 * 2 * rows * width + 4 * width
    # A square, a sum and two products for each element.
    assert found.flops == pytest.approx(4 * rows * width, rel=0.01)


def test_scopes_add_up_and_the_listing_shows_each_equation():
    def block(x, w):
        with jax.named_scope("mlp"):
            up = jax.named_scope("up")(jnp.matmul)(x, w)
            return jax.named_scope("down")(repeat)(w.__matmul__, up, 3)

    found = cost(block)
    assert {name: part.flops for name, part in found.by_scope().items()} == {
        "mlp/up": DOT,
        "mlp/down": 3 * DOT,
    }
    assert found.by_scope(1) == {"mlp": found} == {"mlp": sum(found.scopes.values())}
    assert (2 * found).by_scope()["mlp/up"].flops == 2 * DOT
    assert "# 3 trips, in mlp/down" in found.listing
    line = (
        f"v2:float32[256,256] = dot_general v0 v1 # {DOT:,} FLOPs, {3 * MATRIX:,} bytes, in mlp/up"
    )
    assert found.listing.splitlines()[1].split() == line.split()


def test_arguments_may_be_trees_keywords_numbers_and_keys():
    def noisy(params, key, rate, *, x):
        return {"y": x @ params["w"] * rate + jax.random.normal(key, (N, N)), "n": x.argmax()}

    shapes, forward, backward = roofline_and_grad(noisy, argnums=0)(
        {"w": X}, jax.random.key(0), 0.5, x=jnp.ones((N, N))
    )
    assert (shapes["y"].shape, shapes["n"].dtype) == ((N, N), jnp.int32)
    assert forward.matmul_flops == backward.matmul_flops == {"float32": DOT}
    assert forward.uncosted == set()
    power = jax.jit(jnp.linalg.matrix_power, static_argnums=1)
    assert cost(power, X, 4).flops == 2 * DOT
