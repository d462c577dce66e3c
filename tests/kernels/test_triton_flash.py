"""Our Triton attention: interpreted against NumPy, and compiled for each card that runs it."""

import functools

import jax
import numpy as np
import pytest

from fp8train.costs.api import roofline
from fp8train.costs.rates import LAUNCH_SECONDS, OWN_RATE, Rates
from fp8train.kernels import triton_flash
from fp8train.kernels.attention_forms import MASKED_CUDNN, TRITON, abstract_form, forms_for
from fp8train.kernels.choice import Call, Kernels
from fp8train.kernels.trials.trial import Attempt, Trial
from fp8train.parallel.abstract import AbstractDevice
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import entry_of, instructions, walk
from fp8train.tools.verify.report import compile_step, speed_of
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training import describe
from fp8train.training.inputs import without_data
from tests.helpers import small_config
from tests.kernels.test_flash import documents, of_a_stripe, random_arrays

AMPERE, BLACKWELL = (8, 0), (10, 0)
S = jax.ShapeDtypeStruct


@functools.cache
def both_passes(capability, interpret=True):
    def passes(q, k, v, g, reach):
        attend = functools.partial(triton_flash.attention, capability=capability)
        mixed, pullback = jax.vjp(lambda *qkv: attend(*qkv, reach, interpret), q, k, v)
        return mixed, *pullback(g)

    return jax.jit(passes)


@pytest.mark.parametrize(
    ("capability", "dim", "stride"),
    [(AMPERE, 24, 1), pytest.param(BLACKWELL, 72, 3, marks=pytest.mark.slow)],
)
def test_documents_windows_stripes_and_any_reach_at_all(capability, dim, stride):
    rng, shape = np.random.default_rng(0), (2, 390) if stride == 1 else (1, 390)
    arrays = random_arrays(rng, *shape, dim, np.float32)
    reaches = [documents(rng, *shape, mean) for mean in (1, 100, 1e9)]
    reaches += [np.full(shape, window, np.int32) for window in (254, 255)]
    for reach in (*reaches, rng.integers(200, 390, size=shape, dtype=np.int32)):
        for got, want in of_a_stripe(both_passes(capability), stride, *arrays, reach):
            np.testing.assert_allclose(got, want, atol=2e-5)


def test_tiles_that_are_masked_whole_are_never_read():
    """A NaN in a tile that is multiplied would spread, even under a weight of zero."""
    arrays = random_arrays(np.random.default_rng(0), 2, 390, 24, np.float32)
    for x in arrays:
        x[:, 128:256] = np.nan
    for found in both_passes(AMPERE)(*arrays, np.int32([np.r_[:128, :128, :134]] * 2)):
        finite = np.isfinite(found).all(axis=(0, 2, 3))
        assert finite.tolist() == [n // 128 != 1 for n in range(390)]


@pytest.mark.parametrize(
    ("capability", "dim", "how", "forms"),
    [
        ("8.0", 128, {}, (TRITON[AMPERE], MASKED_CUDNN)),
        ("8.9", 256, {}, (TRITON[AMPERE],)),
        ("8.9", 128, {"triton": False}, (MASKED_CUDNN,)),
        ("10.0", 192, {}, (TRITON[BLACKWELL], MASKED_CUDNN)),
        ("10.0", 64, {"packed": False, "sinks": True}, (TRITON[BLACKWELL],)),
        ("12.0", 128, {}, (TRITON[AMPERE], MASKED_CUDNN)),  # It has an L4's shared memory.
        ("10.0", 512, {}, ()),
        ("9.0", 128, {}, (MASKED_CUDNN,)),
        ("7.5", 128, {}, ()),
    ],
)
def test_which_cards_get_it(capability, dim, how, forms):
    device = AbstractDevice("a card", capability)
    assert forms_for(device, Kernels.XLA, dim, "bfloat16", **{"packed": True} | how) == forms


def test_plan_counts_nine_matmuls_on_padded_heads():
    def passes(q, k, reach):
        attend = functools.partial(abstract_form(TRITON[AMPERE]).fast, window=None, interpret=True)
        mixed, pullback = jax.vjp(lambda q, k: attend(q, k, k, None, reach), q, k)
        return pullback(mixed)

    shapes = S((1, 512, 2, 3, 96), "bfloat16"), S((1, 512, 2, 96), "bfloat16"), S((1, 512), "int32")
    assert sum(roofline(passes)(*shapes)[1].matmul_flops.values()) == 9 * 6 * 512 * 512 * 128


def test_a_trial_of_one_row_has_a_document_that_begins_inside_a_tile():
    q, k = S((1, 2048, 1, 1, 8), "bfloat16"), S((1, 2048, 1, 8), "bfloat16")
    call = Call(TRITON[AMPERE], (q, k, k, None, S((1, 2048), "int32")), (("window", None),))
    trial = Trial(call, interpret=False)
    (starts,) = np.nonzero(trial.inputs(trial.rows[0])[0][-1][0] == 0)
    assert {bool(x % 16) for x in starts if x > 128} == {True, False}


@pytest.mark.slow
def test_it_passes_its_trial_in_bfloat16_with_sinks_and_a_window():
    q, k = S((2, 200, 1, 2, 24), "bfloat16"), S((2, 200, 1, 24), "bfloat16")
    shapes = (q, k, k.update(shape=(2, 200, 1, 16)), S((1, 2), "float32"), S((2, 200), "int32"))
    trial = Trial(Call(TRITON[BLACKWELL], shapes, (("window", 50),)), interpret=True)
    assert Attempt(trial, jax.devices()[0]).verdict().fault is None


@functools.cache
def card_of(name):
    return compile_only_mesh(load_config([f"hardware={name}"]).hardware, (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("card", "capability"), [("l4", AMPERE), ("b200", BLACKWELL)])
def test_each_tiling_fits_its_card_and_spills_nothing(card, capability, dim, cuda_extra):
    mesh = card_of(card)
    shape = functools.partial(S, sharding=jax.NamedSharding(mesh, jax.P()))
    q, k = (shape((2, 8192, heads, dim), "bfloat16") for heads in (32, 8))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = both_passes(capability, False).lower(q, k, k, q, shape((2, 8192), "int32"))
    no_spill = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}
    compiled = lowered.compile(no_spill | {"xla_backend_optimization_level": 3})  # as in a run
    assert sum(x.is_triton for x in instructions(compiled.as_text())) == 3


@pytest.mark.slow
def test_tiles_that_are_too_large_for_the_card_are_a_fault_and_no_lack_of_memory(cuda_extra):
    q, k = S((1, 256, 1, 1, 128), "bfloat16"), S((1, 256, 1, 128), "bfloat16")
    call = Call(TRITON[BLACKWELL], (q, k, k, None, None), (("window", None),))
    verdict = Attempt(Trial(call, interpret=False), card_of("l4").devices.flat[0]).verdict()
    assert "Shared memory size limit exceeded" in verdict.fault


@pytest.mark.slow
def test_a_packed_step_holds_no_scores_and_is_timed_at_our_own_rate(cuda_extra):
    model = [f"model.{x}" for x in ("layers=1", "remat=attention", "heads=2", "head_dim=64")]
    length, rows = 4096, ["data.pack=true", "seq_len=4096", "batch_size=1", "mesh=1x1"]
    config = without_data(small_config("hardware=a100", "precision=bf16", *model, *rows))
    program, step = compile_step(config)
    assert describe.kernels(program) == "XLA; attention in Triton"
    entry = entry_of(step.as_text())
    # A library's workspace is flat. Plain JAX, whose blocks are the smallest, takes 512 queries.
    assert max(x.size for op in walk(entry) for x in op.results if x.shape[1:]) < 512 * length
    ours = [x for x in walk(entry) if x.is_attention]
    assert sorted(x.kernel for x in ours) == sorted(triton_flash.MATMULS)  # None is recomputed.
    flops, rates = 9 * config.model.heads * 64 * length**2, Rates(config.hardware)
    assert sum(x.flops for x in ours) == flops
    seconds = speed_of(program, step, entry)["schedule"]["kernel_seconds"]["attention"]
    rate = OWN_RATE * rates.bf16_peak * rates.efficiency.attention
    assert seconds == pytest.approx(flops / rate + 3 * LAUNCH_SECONDS)
