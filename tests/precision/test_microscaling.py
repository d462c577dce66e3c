"""Blackwell's path for MXFP8 and NVFP4, interpreted on meshes, against the emulation."""

from dataclasses import replace

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.config.mesh import Rules
from fp8train.kernels import fp4_cast, micro_dot
from fp8train.kernels.choice import Call, Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.trials.trial import Attempt, Trial
from fp8train.numerics import observation
from fp8train.numerics.formats import E2M1, E4M3
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.recipes.mx import MXFP8
from fp8train.precision.recipes.nvfp4 import NVFP4
from fp8train.precision.recipes.nvfp4_forward import NVFP4Forward

RULES = Rules(batch=("data",), sequence=("model",), hidden=("data",), mlp=("model",))
UP = MatmulAxes(("batch", "sequence", None), ("hidden", "mlp"), ("batch", None, "mlp"))
DOWN = MatmulAxes(("batch", None, "mlp"), ("mlp", "hidden"), ("batch", "sequence", None))
EMULATED = Backend(Lowering.CPU, probing=False)


def passes(recipe, backend, mesh, axes, sizes):
    """Returns the three products, the observations, and the kernels that were called."""
    (rows, length, inputs, outputs), rng = sizes, np.random.default_rng(0)
    shapes = (rows, length, inputs), (inputs, outputs), (rows, length, outputs)
    x, weight, g = (jnp.asarray(rng.normal(size=n), recipe.dtype) for n in shapes)
    noted = []

    def both(matmul, x, weight, g):
        probe = jnp.zeros((3, observation.SIZE))
        y, pullback = jax.vjp(lambda *xs: matmul(*xs[:2], recipe.init(), xs[2]), x, weight, probe)
        return y, *pullback(g)

    layout, given = Layout(local_mesh(mesh), RULES), (x, weight.astype("f4"), g)
    noting = replace(backend, kernels=replace(backend.kernels, note=noted.append))
    with layout.active():
        jax.eval_shape(lambda *xs: both(Matmul(recipe, noting, axes=axes), *xs), *given)
    *found, seen = layout.jit(lambda *xs: both(Matmul(recipe, backend, axes=axes), *xs))(*given)
    return (
        [np.float32(y) for y in found],
        observation.summarize(seen),
        {x.kernel.name for x in noted},
    )


def distances(ours, theirs):
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(
    ("recipe", "kernels", "mesh", "axes", "sizes"),
    [
        (MXFP8(), Kernels.XLA, (1, 1), UP, (3, 15, 72, 40)),  # Every side is padded.
        pytest.param(
            MXFP8(), Kernels.INTERPRETED, (2, 2), UP, (2, 256, 256, 256), marks=pytest.mark.slow
        ),
        pytest.param(
            NVFP4Forward(),
            Kernels.INTERPRETED,
            (2, 2),
            DOWN,
            (2, 256, 256, 256),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            NVFP4Forward(), Kernels.XLA, (2, 1), UP, (2, 32, 48, 96), marks=pytest.mark.slow
        ),
    ],
)
def test_the_products_are_those_of_the_emulation(recipe, kernels, mesh, axes, sizes):
    native = replace(EMULATED, kernels=kernels, microscaling=True)
    got, seen, called = passes(recipe, native, mesh, axes, sizes)
    want, expected, _ = passes(recipe, EMULATED, mesh, axes, sizes)
    assert "MXFP8 GEMM in cuDNN" in called and ("cast to MXFP8" in called) == kernels.fused
    assert max(distances(got[:2], want[:2])) < 4e-3  # Each device's sum is rounded to bfloat16.
    assert distances(got, want)[2] < 1e-6
    np.testing.assert_array_equal(seen.amax, expected.amax)


@pytest.mark.slow
def test_nvfp4_errs_as_its_emulation_does_with_an_outer_scale_for_each_device():
    native, case = (
        replace(EMULATED, kernels=Kernels.INTERPRETED, microscaling=True),
        ((2, 2), UP, (2, 256, 256, 256)),
    )
    got, _, called = passes(NVFP4(), native, *case)
    assert called == {"NVFP4 GEMM in cuDNN", "cast to NVFP4", "cast: amax for NVFP4"}
    emulated, exact = (passes(x, EMULATED, *case)[0] for x in (NVFP4(), MXFP8()))
    np.testing.assert_allclose(distances(got, exact), distances(emulated, exact), rtol=0.02)
    for a, b, c in zip(got, emulated, exact, strict=True):
        assert np.vdot(a, c) / np.vdot(b, c) == pytest.approx(1, abs=4e-3)


@pytest.mark.slow
def test_a_mesh_that_cuts_a_block_is_emulated_in_that_pass(caplog):
    """Each device has 24 outputs, which only the input's gradient contracts."""
    native, recipe = replace(EMULATED, microscaling=True), NVFP4(stochastic=False)
    got, want = (passes(recipe, native, mesh, UP, (1, 32, 32, 48)) for mesh in ((1, 2), (1, 1)))
    assert max(distances(got[0], want[0])) < 6e-3 and got[2] == {"NVFP4 GEMM in cuDNN"}
    assert "the mesh cuts" in caplog.text


def test_any_two_outer_scales_have_an_exact_product_in_bfloat16():
    amax = jnp.float32(2.0 ** np.random.default_rng(0).uniform(-40, 10, (2, 999)))
    for recipe in (NVFP4(), NVFP4Forward()):
        scales = recipe.outer_scale(amax)
        assert (scales.prod(0).astype("bfloat16") == scales.prod(0)).all()
        assert (amax / scales <= 448 * 6).all() and (amax / scales > 448 * 3).all()


@pytest.mark.slow
def test_the_check_on_the_card_notices_a_scale_in_the_wrong_place():
    typed = jax.ShapeDtypeStruct
    scales, values = typed((1, 2, 32, 16), jnp.float8_e4m3fn), typed((128, 64), "uint8")
    arrays, dot = (scales, scales, values, values, typed((), "bfloat16")), micro_dot.KERNELS[E2M1]
    wrong = replace(dot, fast=lambda first, *xs, **how: dot.fast(first[:, ::-1], *xs, **how))
    calls = [Call(x, arrays, (("dtype", jnp.dtype("bfloat16")),)) for x in (dot, wrong)]
    scheme = (("scheme", fp4_cast.Scheme(E4M3)),)
    calls.append(Call(fp4_cast.CAST, (typed((128, 128), "bfloat16"), None, None), scheme))
    sent = cloudpickle.loads(cloudpickle.dumps([Trial(x, interpret=True) for x in calls]))
    assert dict(sent[2].call.options)["scheme"].columns is E4M3
    faults = [Attempt(trial, jax.devices()[0]).verdict().fault for trial in sent]
    assert list(map(bool, faults)) == [False, True, False]
