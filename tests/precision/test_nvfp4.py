"""NVFP4 against NumPy and ml_dtypes, its random rounding, and its step."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from fp8train.decoding.decoder import Decoder
from fp8train.kernels.lowering import Lowering
from fp8train.models.transformer import TransformerBlueprint
from fp8train.numerics.formats import E2M1
from fp8train.numerics.hadamard import SIGNS
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul
from fp8train.precision.recipe import Role
from fp8train.precision.recipes.nvfp4 import NVFP4
from fp8train.precision.scales import with_draws
from tests.experts.test_layer import MOE
from tests.helpers import batch_for, small_program, through_the_host, train_steps
from tests.inference.test_bad_input import refused
from tests.plugins.test_optimizers import bits

NEAREST = NVFP4(stochastic=False, dtype="float32")


def by_numpy(x, height, width):
    """The values, each one's block scale, and the tensor's scale."""
    overall = np.abs(x).max() / np.float32(448 * 6)
    values, scales = np.zeros_like(x), np.zeros_like(x)
    for top in range(0, len(x), height):
        for left in range(0, x.shape[1], width):
            at = np.s_[top : top + height, left : left + width]
            scales[at] = (np.abs(x[at]).max() / np.float32(6) / overall).astype(
                ml_dtypes.float8_e4m3fn
            )
            if scales[at].any():
                values[at] = (
                    (x[at] / (scales[at] * overall)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
                )
    return values, scales, overall


def restored(*arguments):
    values, scales, overall = by_numpy(*arguments)
    return np.float64(values) * scales * overall


def rotated(x):
    matrix = np.ones((1, 1))
    for _ in range(4):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    whole = len(x) // 16 * 16
    mixed = (matrix * SIGNS / 4 @ x[:whole].reshape(-1, 16, x.shape[1])).reshape(whole, -1)
    return np.float32(np.vstack([mixed, x[whole:]]))


def random(rng, *shape):
    return np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-20, 4, (shape[0], 1)))


@pytest.mark.parametrize("lowering", [Lowering.CPU, Lowering.BFLOAT16, Lowering.NATIVE])
@pytest.mark.parametrize(("role", "height"), [(Role.INPUT, 1), (Role.WEIGHT, 16)])
def test_values_and_scales_are_bit_equal(role, height, lowering):
    x = random(np.random.default_rng(0), 70, 200)
    x[::2] = x[::2].astype(ml_dtypes.bfloat16)  # These meet ties.
    got, seen = jax.jit(lambda x: NEAREST.operand(x, role, {}, 1, lowering=lowering))(x)
    values, scales, overall = by_numpy(x, height, 16)
    np.testing.assert_array_equal(np.float32(got.values), values)
    np.testing.assert_array_equal(got.scale_inv, scales[::height, ::16])
    assert got.overall == overall and seen.underflows == (scales == 0).sum()


def test_three_passes_with_the_transform_in_the_weights_gradient_alone():
    rng = np.random.default_rng(0)
    x, weight, g = (np.float32(rng.normal(size=n)) for n in ((40, 48), (48, 32), (40, 32)))
    y, pullback = jax.vjp(Matmul(NEAREST, Backend(Lowering.CPU)), x, weight)
    square = restored(weight, 16, 16)
    dw = restored(rotated(x), 16, 1).T @ restored(rotated(g), 16, 1)
    wanted = (restored(x, 1, 16) @ square, restored(g, 1, 16) @ square.T, dw)
    for got, want in zip((y, *pullback(g)), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    assert 0.05 < np.linalg.norm(dw - x.T @ g) / np.linalg.norm(dw) < 0.2


def test_the_decoder_holds_the_very_weights_that_training_multiplies():
    program = small_program("precision=nvfp4", "model.layers=1")
    parts, down = program.skeleton.parts, "layers.mlp.down"
    weight = random(np.random.default_rng(0), *parts[down].shape)

    def read(name, layer):
        return weight if name == down else np.ones(parts[name].shape, np.float32)

    decoder = Decoder(TransformerBlueprint(program.config.model, NVFP4()), program.layout, rows=1)
    held = decoder.load(read, {}).layers[0][f"{down}.kernel"].quantized[0]
    values, scales, overall = by_numpy(weight, 16, 16)
    np.testing.assert_array_equal(np.float32(held.values), values * scales)
    assert held.scale_inv == overall


def test_only_gradients_round_at_random_and_with_no_bias():
    x = jnp.float32([[0.1, -0.3, 0.7, 1.2, -1.9, 2.4, 3.3, -4.1, 5.9, 6, 0, 1.5, 0, 0, 0, 0]])

    def draws(role):
        def one(draw):
            state = {"draw": jnp.full(3, draw)}
            return NVFP4().operand(x, role, state, 1, lowering=Lowering.CPU)[0].restored()

        return np.asarray(jax.vmap(one)(jnp.arange(20_000.0)))

    found = draws(Role.GRADIENT)
    assert (np.abs(found.mean(0, np.float64) - x) <= 4 * found.std(0) / 20_000**0.5 + 1e-6).all()
    np.testing.assert_allclose(found, np.float32(found.astype(E2M1.dtype)), atol=1e-6)
    assert not np.ptp(draws(Role.INPUT), axis=0).any()


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_zeros_stay_zeros_and_nothing_hides_what_is_not_finite(bad):
    for role in Role:
        zeros, broken = (
            NVFP4().operand(x, role, NVFP4().init(), 1, lowering=Lowering.CPU)[0].restored()
            for x in (jnp.zeros((16, 16)), jnp.ones((16, 16)).at[2, 3].set(bad))
        )
        assert not zeros.any() and np.isnan(broken[2, 3])


def test_draws_differ_by_seed_step_site_and_layer():
    scales = {f"{site}.scales.draw": jnp.zeros((4, 3)) for site in "ab"}
    found = [with_draws(scales, seed, step) for seed, step in ((0, 0), (0, 1), (1, 0))]
    assert len(np.unique(jax.tree.leaves(found))) == 3 * 2 * 4 * 3


@pytest.mark.slow
def test_it_trains_with_its_last_layer_wide_and_resumes_exactly():
    """The model has experts as well as dense projections."""
    common = [*MOE, "optimizer=muon", "mesh=2x2", "accumulate=2"]
    program = small_program(*common, "precision=nvfp4", "precision.wide_share=0.5")
    assert {tuple(x.narrow for x in own.matmuls) for own in program.skeleton.sites.values()} == {
        (True, False)
    }
    state, losses = train_steps(program, 6)
    exact = train_steps(small_program(*common, "precision=bf16"), 6)[1]
    np.testing.assert_allclose(losses, exact, rtol=0.03)
    assert (
        losses != exact
        and np.isfinite(jax.tree.leaves(program.diagnose(state, batch_for(program)))[0]).all()
    )
    states = (
        through_the_host(program, state)._replace(counters=jax.tree.map(jnp.copy, state.counters)),
        state,
    )
    after = [program.step(x, program.empty_window(), batch_for(program))[0] for x in states]
    assert bits(after[0]) == bits(after[1])


def test_lora_is_refused(cli):
    refused(cli("train", "precision=nvfp4", "lora.rank=4"), "one-byte base")
