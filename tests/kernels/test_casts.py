"""The fused casts against NumPy: interpreted, under the race detector, and compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# Neither name is public in every supported version of JAX.
from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from fp8train.kernels import cast, norm, rope, swiglu
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.numerics.formats import E4M3, E5M2
from fp8train.parallel.compiler import compiler_options
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.target import compile_only_mesh
from tests import reference

SCALE = np.float32(200)


def kernels(interpret, scale=SCALE):
    """Each takes x and a second array like it, and stands beside what it computes."""
    norms = norm.NormKernels(1e-5, interpret, block_rows=2)
    scale = jax.tree.map(jnp.asarray, scale)
    return {
        "cast": (lambda x, y: cast.cast(x, scale, E4M3, interpret), lambda x, y: x),
        "norm": (
            lambda x, y: norms.cast(x, y[0], scale, E4M3),
            lambda x, y: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * y[0],
        ),
        "swiglu": (
            lambda x, y: swiglu.cast(jnp.stack([x, y], 1), scale, E4M3, interpret),
            lambda x, y: x / (1 + np.exp(-x)) * y,
        ),
    }


def swiglus_gradient(gate, up, g):
    sigmoid = 1 / (1 + np.exp(-gate))
    return [g * up * (sigmoid + gate * sigmoid * (1 - sigmoid)), g * gate * sigmoid]


def unrotated(dq, dk, dv, cos, sin):
    """As complex numbers, the pairs of features are multiplied by the rotation's conjugate."""
    half = cos.shape[1]
    dq, dk, dv = (x.reshape(len(x), dk.shape[1] // half // 2, -1, 2, half) for x in (dq, dk, dv))
    both = np.concatenate([dq, dk], 2)
    rotated = (both[..., 0, :] + 1j * both[..., 1, :]) * (cos - 1j * sin)[:, None, None]
    return np.concatenate([np.stack([rotated.real, rotated.imag], 3), dv], 2).reshape(len(dq), -1)


def ropes_arrays(x, y, half):
    """Two key heads with three queries each, or one with heads of 128."""
    return (
        x,
        y[:, :128],
        y[:, 128:256],
        *(y[:, at : at + half].astype("float32") for at in (256, 320)),
    )


def transposing_kernels(interpret, scale=SCALE):
    norms, scale = norm.NormKernels(1e-5, interpret), jax.tree.map(jnp.asarray, scale)
    found = {
        "cast": lambda x, y: cast.cast_both_ways(x, scale, E4M3, interpret),
        "norm": lambda x, y: norms.cast_both_ways(x, y[0], scale, E4M3),
        "swiglu": lambda x, y: swiglu.cast_both_ways(jnp.hstack([x, y]), scale, E4M3, interpret),
    }
    pairs = {name: (f, kernels(interpret)[name][1]) for name, f in found.items()}
    pairs["swiglu's gradient"] = (
        lambda x, y: swiglu.cast_backward(jnp.hstack([x, y]), y[::-1], scale, E4M3, interpret),
        lambda x, y: np.hstack(swiglus_gradient(x, y, y[::-1])),
    )
    for half in (32, 64):
        pairs[f"rope's gradient, {2 * half},"] = (
            lambda x, y, half=half: rope.cast_backward(
                *ropes_arrays(x, y, half), scale, fmt=E4M3, interpret=interpret
            ),
            lambda x, y, half=half: unrotated(*ropes_arrays(x, y, half)),
        )
    return {f"{name} both ways": pair for name, pair in pairs.items()}


def arrays(shape):
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=(2, *shape)) * 2.0 ** rng.integers(-14, 3, (2, *shape)))


def assert_right(name, interpret, shape):
    kernel, on_paper = (kernels(interpret) | transposing_kernels(interpret))[name]
    x, y = arrays(shape)
    values, amax, counts, transposed = jax.device_get(jax.jit(kernel)(x, y))
    source = on_paper(np.float64(x), np.float64(y))
    want = reference.quantized(source, SCALE, reference.E4M3)
    assert values.dtype == want.dtype
    assert (values != want).mean() <= (0 if "cast" in name else 1e-4)  # A last bit may tip a tie.
    if name.endswith("both ways"):
        np.testing.assert_array_equal(transposed, values.T)
    assert amax == pytest.approx(np.abs(source).max(), rel=1e-5)
    assert counts.tolist() == [(np.abs(source) * SCALE > 448).sum(), (want == 0).sum()]


@pytest.mark.parametrize("name", kernels(True))
@pytest.mark.parametrize("shape", [(5, 4), (19, 1000), (3, 1152), (3, 8192)])
def test_values_and_statistics(name, shape):
    assert_right(name, True, shape)


@pytest.mark.parametrize("name", transposing_kernels(True))
def test_values_statistics_and_transposed_copy(name):
    assert_right(name, True, (256, 384))


@pytest.mark.parametrize("name", kernels(True) | transposing_kernels(True))
def test_with_no_scale_a_kernel_gives_the_amax(name):
    kernel, on_paper = (kernels(True, None) | transposing_kernels(True, None))[name]
    x, y = arrays((128, 384))
    want = np.abs(on_paper(np.float64(x), np.float64(y))).max()
    assert jax.jit(kernel)(x, y) == pytest.approx(want, rel=1e-5)


def test_the_gradient_of_swiglu():
    halves, g = np.moveaxis(arrays((19, 1000)), 0, 1), arrays((19, 1000))[1, ::-1]
    want = np.stack(swiglus_gradient(np.float64(halves[:, 0]), np.float64(halves[:, 1]), g), 1)
    np.testing.assert_allclose(swiglu.backward_kernel(halves, g, True), want, 1e-5, 1e-6)


def test_an_infinity_is_not_hidden():
    values, amax, *_ = cast.cast(jnp.float32([[1, np.inf, np.nan]]), jnp.float32(2), E5M2, True)
    np.testing.assert_array_equal(np.float32(values), [[2, np.nan, np.nan]])
    assert amax == np.inf


@pytest.mark.parametrize("name", [*kernels(True), "forward", "backward"])
def test_no_race_in_mosaics_own_interpreter(name):
    detector = InterpretGPUParams(detect_races=True)
    if name in ("forward", "backward"):
        x, g = arrays((5, 200))
        args = (x, g[0], g)[: 2 + (name == "backward")]
        got, want = (
            getattr(norm.NormKernels(1e-5, how, 2), name)(*args) for how in (detector, True)
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)
    else:
        assert_right(name, detector, (17, 200))
    assert not get_races().races_found


@pytest.mark.parametrize(
    ("width", "dtype", "products"),
    [
        (4, "float32", "float32"),
        (768, "float16", "bfloat16"),
        (1000, "bfloat16", "float16"),
        (4096, "bfloat16", "float32"),
        (8192, "float32", "float32"),
    ],
)
def test_every_kernel_compiles_for_an_h100(cuda_extra, width, dtype, products):
    def every(x, y):
        norms = norm.NormKernels(1e-5, products=products)
        casts = [kernel(x, y) for kernel, _ in kernels(False).values()]
        casts.append(swiglu.backward_kernel(jnp.stack([x, y], 1), y, False))
        return casts, norms.forward(x, y[0]), norms.backward(x, y[0], y)

    placed = jax.NamedSharding(compile_only_mesh(load_config().hardware, (1, 1)), jax.P())
    x = jax.ShapeDtypeStruct((37, width), dtype, sharding=placed)
    assert jax.jit(every).lower(x, x).compile().as_text().count('target="mosaic_gpu') == 6


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter lacks layouts")
@pytest.mark.parametrize("name", transposing_kernels(True))
def test_no_race_in_the_tiles_copies(name):
    assert_right(name, InterpretGPUParams(detect_races=True), (128, 384))
    assert not get_races().races_found


@pytest.mark.parametrize("scale", [SCALE, None])
def test_every_tile_kernel_compiles_for_an_h100(cuda_extra, scale):
    def every(x, y):
        found = transposing_kernels(False, scale) | (kernels(False, None) if scale is None else {})
        return [kernel(x, y) for kernel, _ in found.values()]

    placed = jax.NamedSharding(compile_only_mesh(load_config().hardware, (1, 1)), jax.P())
    x = jax.ShapeDtypeStruct((256, 384), "bfloat16", sharding=placed)
    count = jax.jit(every).lower(x, x).compile().as_text().count('target="mosaic_gpu')
    assert count == (9 if scale is None else 6)


@pytest.mark.slow
def test_an_fp8_layer_on_kernels_has_no_transpose_of_its_own(cuda_extra):
    """With XLA's casts the same search finds them, so it can fail."""
    placed = jax.NamedSharding(compile_only_mesh(load_config().hardware, (1, 1)), jax.P())
    axes = MatmulAxes(("batch", None), ("hidden", "mlp"), ("batch", "mlp"))
    recipe = DelayedScaling()

    def transposes(choice):
        matmul = Matmul(recipe, Backend(Lowering.NATIVE, choice, probing=False), axes=axes)

        def passes(x, weight, state):
            y, pullback = jax.vjp(lambda x, w: matmul(x, w, state), x, weight)
            return pullback(y)

        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed),
            (jnp.ones((256, 128), "bfloat16"), jnp.ones((128, 384)), recipe.init()),
        )
        compiled = (
            jax.jit(passes, compiler_options=compiler_options("gpu")).lower(*shapes).compile()
        )
        found = list(instructions(compiled.as_text()))
        assert sum(x.target.endswith("$f8") for x in found) == 3
        return [x for x in found if x.opcode == "transpose"]

    assert transposes(Kernels.XLA)
    assert not transposes(Kernels.PALLAS)
