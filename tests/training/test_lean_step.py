"""What saves memory or passes must leave the step's results as they are."""

import jax
import numpy as np
import pytest

import fp8train
from fp8train.kernels import attention, tiles
from fp8train.models import loss
from fp8train.precision.recipe import Role
from tests.helpers import batch_for, equations, small_program, started


def gradient_function(program):
    def function(weights, scales, batch):
        return program.gradients(weights, scales, batch, probing=False)

    return program.recipe.wrap(function)


def results(program, state):
    found = program.jit(gradient_function(program))(state.weights, state.scales, batch_for(program))
    return jax.device_get(fp8train.as_array(found, "float32"))


def assert_close(got, want, tolerance):
    assert got[0]["loss"] == pytest.approx(want[0]["loss"], rel=tolerance / 10)
    for name, grad in want[1].items():
        assert np.linalg.norm(got[1][name] - grad) < tolerance * np.linalg.norm(grad), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tolerance"), [("precision=fp32 mesh=2x2", 1e-5), ("precision=scalify", 0.1)]
)
def test_blocks_of_queries_and_chunks_of_tokens(monkeypatch, settings, tolerance):
    settings = [*settings.split(), "model.layers=1", "model.kv_heads=2", "model.vocab_size=270"]
    whole = small_program(*settings)
    state = whole.init()
    want = results(whole, state)
    monkeypatch.setattr(attention, "BLOCK", 6)
    monkeypatch.setattr(loss, "CHUNK", 270 * 25)
    cut = small_program(*settings)
    assert_close(results(cut, state), want, tolerance)

    jaxpr = jax.make_jaxpr(gradient_function(cut))(state.weights, {}, batch_for(cut)).jaxpr
    shapes = {var.aval.shape for eqn in equations(jaxpr) for var in eqn.outvars}
    logits = [np.prod(shape) for shape in shapes if len(shape) == 3 and shape[-1] == 270]
    assert max(logits) <= 8 * 16 * 270 / 2
    assert not any(shape[-2:] == (16, 16) for shape in shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "mesh=2x2 rules=embed_tp model.remat=full",
        "mesh=2x2 precision=fp8_current model.heads=4 model.kv_heads=2 model.head_dim=64",
        "mesh=2x1 rules=dp accumulate=2 data.pack=true model.sliding_window=5 model.qkv_bias=true "
        "model.mlp_bias=true",
    ],
)
@pytest.mark.usefixtures("untried_kernels")
def test_the_kernels_give_the_gradients_and_observations_of_plain_jax(monkeypatch, settings):
    for size, small in (("HEIGHT", 16), ("WIDTH", 16), ("_BAND", 16), ("_STRIP", 16)):
        monkeypatch.setattr(tiles, size, small)  # so that what is not gathered is cast both ways
    settings = [*settings.split(), "precision.dtype=float32", "model.layers=1"]
    plain, fused = (small_program(*settings, f"kernels={kernels}") for kernels in ("xla", "pallas"))
    assert fused.backend.kernels.fused
    state = started(plain)
    want, got = results(plain, state), results(fused, state)
    assert_close(got, want, 1e-2)  # A last bit can tip an element into the next FP8 value.
    for site, seen in want[2].items():
        np.testing.assert_array_equal(got[2][site][..., :2048] > 0, seen[..., :2048] > 0)
        counts = np.array(got[2][site][..., 2048:] - seen[..., 2048:])
        if site.endswith("qkv") and fused.backend.form:
            # A query with one key has no gradient. Flash attention leaves it a residue of
            # rounding, which may count as an underflow. Each of the 8 rows has one such query.
            assert 0 <= counts[0, Role.GRADIENT, 1] <= 8 * fused.config.model.width
            counts[0, Role.GRADIENT, 1] = 0
        np.testing.assert_allclose(counts, 0, atol=2)


def test_under_accumulation_a_weight_is_quantized_once():
    program = small_program("accumulate=2", "model.mlp_width=40")
    shapes = program.state_shapes
    step = jax.make_jaxpr(gradient_function(program))(
        shapes.weights, shapes.scales, program.batch_shape
    )

    def roundings(jaxpr):
        found = (e.outvars[0].aval.shape for e in equations(jaxpr) if e.primitive.name == "round")
        return [shape for shape in found if shape[-2:] == (40, 32)]  # of mlp.down's kernel

    assert roundings(step.jaxpr) == [(2, 40, 32)]
