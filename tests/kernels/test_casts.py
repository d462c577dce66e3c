"""The casts with one scale against NumPy: interpreted, under the race detector, and compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.kernels import cast, norm, rope, swiglu
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.numerics.formats import E4M3, E5M2
from fp8train.parallel.compiler import compiler_options
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.precision.weight import TrainedWeight
from fp8train.tools.verify.hlo import instructions
from tests import reference
from tests.kernels.common import (
    DETECTOR,
    arrays,
    assert_no_race,
    compiled_for_h100,
    count_kernels,
    gated,
    needs_layouts,
    normed,
    ropes_arrays,
    run,
    swiglus_gradient,
    unrotated,
)

SCALE = np.float32(200)

# Each kernel, with a function that makes its arrays from two like matrices, and what it casts.
CASTS = {
    "cast": (cast.CAST, lambda x, y: [x], lambda x: x),
    "norm": (norm.CAST, lambda x, y: [x, y[0]], normed),
    "swiglu": (swiglu.CAST, lambda x, y: [np.hstack([x, y])], lambda x: gated(*np.hsplit(x, 2))),
    "swiglu's gradient": (
        swiglu.BACKWARD_CAST,
        lambda x, y: [np.hstack([x, y]), y[::-1]],
        lambda x, g: swiglus_gradient(*np.hsplit(x, 2), g),
    ),
    "rope's gradient, 64": (rope.BACKWARD_CAST, lambda x, y: ropes_arrays(x, y, 32), unrotated),
    "rope's gradient, 128": (rope.BACKWARD_CAST, lambda x, y: ropes_arrays(x, y, 64), unrotated),
}
BY_ROWS = list(CASTS)[:3]
EVERY = [(name, False) for name in BY_ROWS] + [(name, True) for name in CASTS]


def options(name, both_ways):
    return {"fmt": E4M3, "both_ways": both_ways} | ({"eps": 1e-5} if name == "norm" else {})


def run_cast(name, both_ways, how, shape, scale):
    """Return the kernel's result, and the matrix that it casts in float64."""
    kernel, inputs, on_paper = CASTS[name]
    given = inputs(*arrays(shape))
    found = run(kernel, how, *given, scale, **options(name, both_ways))
    return found, on_paper(*map(np.float64, given))


def assert_right(name, both_ways, how, shape):
    (values, amax, counts, transposed), source = run_cast(name, both_ways, how, shape, SCALE)
    want = reference.quantized(source, SCALE, reference.E4M3)
    assert values.dtype == want.dtype
    assert (values != want).mean() <= (0 if name == "cast" else 1e-4)  # A last bit may tip a tie.
    if both_ways:
        np.testing.assert_array_equal(transposed, values.T)
    assert amax == pytest.approx(np.abs(source).max(), rel=1e-5)
    assert counts.tolist() == [(np.abs(source) * SCALE > 448).sum(), (want == 0).sum()]


@pytest.mark.parametrize("name", BY_ROWS)
@pytest.mark.parametrize("shape", [(19, 1100), (3, 8192)], ids=["ragged", "long"])
def test_values_and_statistics(name, shape):
    assert_right(name, False, True, shape)


@pytest.mark.parametrize("name", CASTS)
def test_values_statistics_and_transposed_copy(name):
    assert_right(name, True, True, (256, 256))


@pytest.mark.parametrize(("name", "both_ways"), EVERY)
def test_with_no_scale_a_kernel_gives_the_amax(name, both_ways):
    amax, source = run_cast(name, both_ways, True, (128, 256), None)
    assert amax == pytest.approx(np.abs(source).max(), rel=1e-5)


def test_the_gradient_of_swiglu():
    gate, up = arrays((19, 1000))
    found = run(swiglu.BACKWARD, True, np.hstack([gate, up]), up[::-1])
    np.testing.assert_allclose(found, swiglus_gradient(np.float64(gate), up, up[::-1]), 1e-5, 1e-6)


def test_an_infinity_is_not_hidden():
    x = np.float32([[1, np.inf, np.nan]])
    found = run(cast.CAST, True, x, np.float32(2), fmt=E5M2, both_ways=False)
    np.testing.assert_array_equal(np.float32(found.values), [[2, np.nan, np.nan]])
    assert found.amax == np.inf


@pytest.mark.parametrize(("name", "rows"), [("cast", 17), ("norm", 9), ("swiglu", 3)])
def test_no_race_in_the_casts_by_rows(name, rows):
    assert_right(name, False, DETECTOR, (rows, 100))
    assert_no_race()


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_no_race_in_the_norm(name):
    x, g = arrays((3, 100))
    args = (x, g[0], g)[: 2 + (name == "backward")]
    passes = (getattr(norm.NormKernels(1e-5, how, 2), name) for how in (DETECTOR, True))
    got, want = (jax.jit(function)(*args) for function in passes)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)
    assert_no_race()


@needs_layouts
@pytest.mark.parametrize("name", CASTS)
def test_no_race_in_the_casts_by_tiles(name):
    assert_right(name, True, DETECTOR, (128, 256 if name in BY_ROWS else 128))  # two tiles or more
    assert_no_race()


def compile_casts(chosen, shape, dtype, scale):
    def every(inputs, scale):
        return [
            CASTS[name][0].fast(*given, scale, interpret=False, **options(name, both_ways))
            for (name, both_ways), given in zip(chosen, inputs, strict=True)
        ]

    inputs = [CASTS[name][1](*np.zeros((2, *shape), jnp.dtype(dtype))) for name, _ in chosen]
    assert count_kernels(compiled_for_h100(every, inputs, scale)) == len(chosen)


@pytest.mark.parametrize(
    ("width", "dtype", "products"), [(4, "float16", "bfloat16"), (1700, "float32", "float32")]
)
def test_every_row_kernel_compiles_for_an_h100(cuda_extra, width, dtype, products):
    def others(x, y):
        norms = norm.NormKernels(1e-5, products=products)
        gradient = swiglu.BACKWARD.fast(jnp.hstack([x, y]), y, False)
        return gradient, norms.forward(x, y[0]), norms.backward(x, y[0], y)

    compile_casts(EVERY[:3], (37, width), dtype, SCALE)
    assert count_kernels(compiled_for_h100(others, *np.zeros((2, 37, width), dtype))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "scale"), [(EVERY[3:], SCALE), (EVERY, None)], ids=["cast", "amax"]
)
def test_every_cast_of_bfloat16_compiles_for_an_h100(cuda_extra, chosen, scale):
    compile_casts(chosen, (256, 256), "bfloat16", scale)


@pytest.mark.slow
def test_an_fp8_layer_on_kernels_has_no_transpose_of_its_own(cuda_extra):
    """With XLA's casts the same search finds them, so it can fail."""
    axes = MatmulAxes(("batch", None), ("hidden", "mlp"), ("batch", "mlp"))
    recipe = DelayedScaling()

    def transposes(choice):
        matmul = Matmul(recipe, Backend(Lowering.NATIVE, choice, probing=False), axes=axes)

        def passes(x, weight, state):
            y, pullback = jax.vjp(lambda x, w: matmul(x, TrainedWeight(w), state), x, weight)
            return pullback(y)

        given = (jnp.ones((256, 128), "bfloat16"), jnp.ones((128, 384)), recipe.init())
        compiled = compiled_for_h100(passes, *given, compiler_options=compiler_options("gpu"))
        found = list(instructions(compiled.as_text()))
        assert sum(x.target.endswith("$f8") for x in found) == 3
        return [x for x in found if x.opcode == "transpose"]

    assert transposes(Kernels.XLA)
    assert not transposes(Kernels.PALLAS)
