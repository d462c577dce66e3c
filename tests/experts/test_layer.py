"""The mixture of experts: its seating, its FP8 matmuls against NumPy, and its whole step."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.config.mesh import MeshShape
from fp8train.data import flags
from fp8train.kernels.lowering import Lowering
from fp8train.models.experts import Experts
from fp8train.models.mixer import LayerBuilder
from fp8train.parallel.abstract import AbstractLayout
from fp8train.precision.backend import Backend
from fp8train.precision.experts.seating import Room, Seating
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.precision.scales import update_scales, value_and_grad
from fp8train.tracking.statistics import health, tensors
from fp8train.tracking.tensors import Tensor
from fp8train.training import describe
from fp8train.training.abstract import AbstractProgram, model_flops
from tests.helpers import batch_for, small_config, small_program, started
from tests.inference.test_bad_input import refused

MOE = ["model=tiny_moe", "model.experts=4", "model.expert_width=16"]
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@settings(max_examples=25)
@given(st.integers(0, 999), st.floats(0.05, 5))
def test_every_pair_has_a_row_of_its_own_in_a_tile_of_its_expert(seed, evenness):
    rng, room = np.random.default_rng(seed), Room.of(200, 2, experts=3, among=12, height=16)
    odds = rng.dirichlet([evenness] * 5) + 1e-9  # The last two are other devices' experts.
    chosen = np.stack([rng.choice(5, 2, False, odds / odds.sum()) for _ in range(200)])
    seating, seated = Seating.of(jnp.asarray(chosen), 3, room), np.zeros_like(chosen)
    assert seating.rounds <= room.rounds
    for seats in map(seating.round, range(seating.rounds)):
        row, pair = np.asarray(seats.row), np.ravel(seats.pair)
        seated += (here := row < pair.size)
        assert (pair[row[here]] == np.flatnonzero(here)).all()
        assert (seats.expert[row[here] // 16] == chosen[here]).all()
        assert seats.filled.sum() * 16 == here.sum()
    np.testing.assert_array_equal(seated, chosen < 3)


def rounded(x, scale, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(np.float32(x) * scale, -top, top).astype(dtype).astype(np.float64) / scale


def by_numpy(experts, x, chosen, gates, g):
    """A token at a time. Returns the result, and the gradients of `x` and of both weights."""
    layers = (experts.gate_up, experts.down)
    w1, w2 = (np.asarray(layer.kernel[...]) for layer in layers)
    s1, s2 = (np.asarray(layer.scale_state()["scale"]) for layer in layers)
    y, dx, dw1, dw2 = map(np.zeros_like, (x, x, w1, w2))
    for (token, slot), e in np.ndenumerate(chosen):
        first, second = rounded(w1[e], s1[e, 1], E4M3), rounded(w2[e], s2[e, 1], E4M3)
        row = rounded(x[token], s1[e, 0], E4M3)
        gate, up = np.einsum("w,wkm->km", row, first)
        sigmoid = 1 / (1 + np.exp(-gate))
        inner = rounded(gates[token, slot] * gate * sigmoid * up, s2[e, 0], E4M3)
        y[token] += inner @ second
        outer = rounded(g[token], s2[e, 2], E5M2)
        slopes = np.stack([up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid])
        halves = rounded(gates[token, slot] * slopes * (second @ outer), s1[e, 2], E5M2)
        dx[token] += np.einsum("km,wkm->w", halves, first)
        dw1[e] += row[:, None, None] * halves
        dw2[e] += np.outer(inner, outer)
    return y, dx, dw1, dw2


@pytest.mark.parametrize("routing", ["uneven", "all to one"])
def test_three_passes_in_fp8_with_scales_for_each_expert(routing):
    recipe, rng = DelayedScaling(dtype="float32", history=2), np.random.default_rng(0)
    experts = Experts(
        LayerBuilder(small_config(*MOE).model, recipe, Backend(Lowering.CPU), nnx.Rngs(0))
    )
    x, g = rng.standard_normal((2, 40, 32), np.float32)
    chosen = rng.choice(3, (40, 1), p=[0.7, 0.2, 0.1]) * (routing == "uneven")
    x *= 4.0**chosen  # Each expert needs another scale, and the last gets no token.
    gates = rng.random((40, 1), np.float32)

    def run(experts, x):
        return experts(x[None], chosen[None], gates[None])[0]

    passes = nnx.jit(value_and_grad(lambda experts: (run(experts, x) * g).sum()))
    update_scales(experts, passes(experts)[2])
    scales = np.asarray(experts.gate_up.scale_state()["scale"])
    assert np.isfinite(scales).all() and (scales > 0).all()
    for e in range(4):  # One that is idle takes its layer's. An amax is rounded up to its bin.
        seen = x[chosen[:, 0] == e] if (chosen == e).any() else x
        assert 1 / 1.125 <= scales[e, 0] * np.abs(seen).max() / 448 <= 1

    y, pullback = jax.vjp(jax.jit(lambda x: run(experts, x)), x)
    grads = passes(experts)[1]
    found = (y, pullback(g)[0], grads["gate_up"]["kernel"][...], grads["down"]["kernel"][...])
    for got, want in zip(found, by_numpy(experts, x, chosen, gates, g), strict=True):
        assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


def trained(*settings, steps=8):
    """Each step's loss, and Adam's first moment after step 1, which is a tenth of the gradient."""
    program = small_program(*MOE, "model.shared_width=24", *settings)
    state, window, losses = started(program), program.empty_window(), []
    for step in range(steps):
        state, window, metrics = program.step(state, window, batch_for(program, step))
        losses.append(float(metrics.loss))
        if step == 0:
            moment = jax.tree.map(np.array, state.optimizer.mu)
    return losses, moment


@pytest.fixture(scope="module")
def exact():
    return trained("precision=fp32", steps=20)


@pytest.mark.parametrize(
    "settings",
    [
        "mesh={data:2,expert:4}",
        pytest.param("mesh={replica:2,expert:2,model:2} model.remat=full", marks=pytest.mark.slow),
        pytest.param("mesh=4x2 rules=embed_tp model.remat=dots", marks=pytest.mark.slow),
    ],
)
def test_a_mesh_gives_the_same_losses(exact, settings):
    losses, _ = trained("precision=fp32", *settings.split(), steps=20)
    np.testing.assert_allclose(losses, exact[0], atol=1e-4)


def gradient_error(moment, exact):
    """The relative error of the first gradient, for the median weight."""
    errors = {n: np.linalg.norm(moment[n] - x) / np.linalg.norm(x) for n, x in exact[1].items()}
    return np.median(list(errors.values()))


# FP8 leaves an error of about 0.2, with the tokens that it reroutes, and bfloat16 one of 0.05.
FP8_ERROR = 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("untried_kernels")
@pytest.mark.parametrize(
    "settings",
    [
        "precision=fp8 mesh={data:2,expert:2} accumulate=2 "
        "precision.per_layer=[{layers:0,sites:experts.down,precision:bf16}]",
        "precision=fp8_block mesh={expert:2,model:2} precision.bf16_reduction=true",
        "precision=mxfp8",
        "precision=fp8_current kernels=pallas unroll=false",
    ],
)
def test_fp8_follows_the_exact_losses(exact, settings):
    losses, moment = trained(*settings.split())
    np.testing.assert_allclose(losses, exact[0][:8], rtol=0.01)
    assert FP8_ERROR < gradient_error(moment, exact) < 0.3


@pytest.mark.slow
def test_bf16_would_not_pass_for_fp8(exact):
    assert gradient_error(trained("precision=bf16", steps=1)[1], exact) < FP8_ERROR


def test_padding_is_not_routed_and_counts_toward_nothing():
    def first_step(length):
        program = small_program(
            *MOE, "model.layers=1", "precision.dtype=float32", "data.pack=true", f"seq_len={length}"
        )
        rows = np.full((8, length + 1), flags.PADDING, np.int32)
        rows[:, :12] = np.random.default_rng(0).integers(256, size=(8, 12))
        state, batch = program.init(), program.place(rows)
        state = state._replace(scales=optax.tree.ones_like(state.scales))
        _, window, metrics = program.step(state, program.empty_window(), batch)
        return metrics.others, window["layers.mlp.experts.down"].elements[..., 0]

    (short, counted), (long, also) = first_step(16), first_step(32)
    assert optax.tree.allclose(short, long, rtol=1e-4) and short.keys() == {
        "balance_loss",
        "dropped_tokens",
        "expert_load",
    }
    np.testing.assert_allclose(counted, also, rtol=1e-5)
    np.testing.assert_allclose(counted.sum(1), 8 * 12 * 2 * 16, rtol=1e-5)


def test_the_guard_can_name_an_experts_tensor():
    program, name = small_program(*MOE), "layers.mlp.experts.down.kernel"
    state = started(program)
    state = state._replace(weights=state.weights | {name: state.weights[name].at[1, 2].mul(9)})
    _, window, metrics = program.step(state, program.empty_window(), batch_for(program))
    np.testing.assert_array_equal(metrics.health, health(window))
    found = tensors(window, program.skeleton.sites)[int(jnp.argmax(metrics.health[:, 0]))]
    assert str(found) == "mlp.experts.down/weight/layer_01/expert_002"
    assert Tensor.parse(str(found)) == found


@pytest.mark.parametrize(
    ("settings", "grouped"),
    [
        ("hardware=b200 precision=mxfp8", True),
        ("hardware=b200 precision=nvfp4", True),
        ("hardware=b200 precision=mxfp8 kernels=xla", False),
        ("hardware=h100 precision=mxfp8", False),
    ],
)
def test_plan_and_the_console_know_where_microscaled_experts_are_grouped(settings, grouped):
    config = small_config(*MOE, *settings.split())
    layout = AbstractLayout(config.hardware, MeshShape().axes, config.rules)
    ((_, line),) = describe._experts(AbstractProgram(config, layout))
    assert line.split("; ")[-1].startswith("grouped GEMMs" if grouped else "a loop")


def test_the_models_flops_are_those_of_the_chosen_experts():
    dense = model_flops(small_config("model.mlp_width=32"))
    router = 6 * 8 * 16 * 2 * 32 * 4
    assert model_flops(small_config(*MOE)) == dense + router
    balanced = small_config(*MOE, "model.balance_loss=0.02", "model.balance_pooled=true")
    assert model_flops(balanced) == dense + router


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("model=tiny_moe model.experts_per_token=9", "from 1 to 8"),
        ("model.experts=4", "experts_per_token=null"),
        ("model.expert_width=64", "without model.experts"),
        ("model=tiny_moe precision=scalify", "cannot serve experts"),
        ("model=tiny_moe mesh={expert:3}", "Use one of 1, 2, 4, 8"),
        ("mesh={data:2,expert:2}", "the model has no experts"),
        ("model=tiny_moe mesh={data:2,expert:4} batch_size=4", 'axes "data" and "expert"'),
        ("model=tiny_moe model.bias_rate=0.1", "without model.router_bias"),
    ],
)
def test_bad_settings(cli, corpus, settings, cause):
    refused(cli("train", f"data.path={corpus}", *settings.split()), cause)
