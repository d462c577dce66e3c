"""The step over a frozen base: its values against NumPy's, and against other ways to run it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

from fp8train.config.lora import SITES, LoraConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.base import base_reader, hold, load_base
from fp8train.models.lora import tuning_of
from fp8train.models.skeleton import Skeleton
from fp8train.models.transformer import TransformerBlueprint, stored_parts
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.runs.base import Base
from fp8train.runs.state import is_calibrated
from fp8train.training.abstract import model_flops
from fp8train.training.build import with_frozen
from tests.helpers import batch_for, small_config, small_program

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def started(program):
    """A calibrated state whose adapters are not zero."""
    state = with_frozen(program, program.init(), Base.new(program.config, None))
    rng = np.random.default_rng(0)
    weights = {
        name: jax.device_put(0.1 * rng.standard_normal(x.shape, np.float32), x.sharding)
        for name, x in sorted(state.weights.items())
    }
    state = state._replace(weights=weights)
    if is_calibrated(state):
        return state
    return state._replace(scales=program.calibrate(state, batch_for(program)))


def first_step(*overrides):
    """The loss, and Adam's first moment, which is a tenth of the gradient."""
    program = small_program("lora.rank=4", "optimizer.clip_norm=null", *overrides)
    state, _, metrics = program.step(started(program), program.empty_window(), batch_for(program))
    return float(metrics.loss), jax.device_get(state.optimizer.mu)


def distance(a, b):
    return float(optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b))


def rounded(x, dtype):
    scale = np.float32(ml_dtypes.finfo(dtype).max) / np.abs(x).max()
    return (x * scale).astype(dtype).astype(np.float64) / scale


def fitted(w):
    """Each output's weights in E4M3, with the largest on the value that leaves the least error."""
    tops = np.float32([448, 416, 384, 352, 320, 288, 256, 240])
    steps = np.abs(w).max(0) / tops[:, None, None, None]
    tried = (w / steps).astype(E4M3).astype(np.float64) * steps
    best = np.square(tried - w).sum(1, keepdims=True).argmin(0)[None]
    return np.take_along_axis(tried, best, 0)[0], np.take_along_axis(steps, best, 0)[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_projection_against_numpy(seed):
    """The base's two dots take FP8 values, and the adapter's take the wide ones."""
    config, lora = small_config().model, LoraConfig(rank=3, alpha=5.0, sites=("up",))
    recipe, backend = CurrentScaling(dtype="float32"), Backend(Lowering.CPU)
    block = Skeleton(TransformerBlueprint(config, recipe, tuning_of(lora)), backend)
    rng, width, mlp = np.random.default_rng(seed), config.width, config.mlp_width
    shapes = [(2, 5, width), (width, 2, mlp), (width, 3), (3, 1, mlp), (2, 5, 2, mlp)]
    x, w, a, b, g = (rng.standard_normal(shape, np.float32) for shape in shapes)
    template = block.stack.templates[0]
    base = {name: x.get_value() for name, x in template.variables.items()}
    base["layers.mlp.gate_up.kernel"] = hold(block, "layers.mlp.gate_up.kernel", w)
    base["layers.mlp.gate_up.probe"] = None

    def project(x, a, b):
        adapters = {"layers.mlp.gate_up.adapters.up_a": a, "layers.mlp.gate_up.adapters.up_b": b}
        return template(base | adapters).mlp.gate_up(x)

    y, pullback = jax.vjp(project, x, a, b)
    (w8, steps), gain, b, up = fitted(w), 5 / 3, b[:, 0], g[:, :, 1]
    want = np.einsum("btw,wkm->btkm", rounded(x, E4M3), w8)
    want[:, :, 1] += gain * x @ a @ b
    low = gain * up @ b.T
    dx = np.einsum("btkm,wkm->btw", rounded(np.float32(g * steps), E5M2) / steps, w8) + low @ a.T
    da, db = np.einsum("btw,btr->wr", x, low), gain * np.einsum("btr,btm->rm", x @ a, up)
    for got, wanted in zip((y, *pullback(g)), (want, dx, da, db[:, None]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3, rtol=1e-4)


def test_the_config_knows_each_projection():
    parts = stored_parts(small_config().model).values()
    assert {x.name for x in parts if x.inputs and x.layers} == {f"layers.{x}" for x in SITES}


def test_only_adapters_have_state_and_the_base_takes_a_byte():
    program = small_program("lora.rank=4", "lora.sites=[q,v_proj,mlp.down]")
    state = program.state_shapes
    stored = {part.name for part in program.skeleton.trained_parts}
    sites = ("attention.q", "attention.v", "mlp.down")
    assert stored == {f"layers.{site}.lora_{end}" for site in sites for end in "ab"}
    assert state.optimizer.mu.keys() == state.weights.keys()
    assert {state.base[f"{x}.kernel"].values.dtype for x in program.skeleton.sites} == {
        np.dtype(E4M3)
    }
    assert state.base["embedding"].dtype == state.base["head"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("settings", "down", "others"),
    [
        (["precision=fp32"], "float32", "float32"),
        (["precision=fp32", "lora.base=bf16"], "bfloat16", "bfloat16"),
        (["precision=bf16", "lora.base=fp8"], "float8_e4m3fn", "float8_e4m3fn"),
        (
            ["precision.per_layer=[{layers:0,sites:down,precision:bf16}]"],
            "bfloat16",
            "float8_e4m3fn",
        ),
    ],
)
def test_the_base_follows_the_precision_unless_it_is_set(settings, down, others):
    base = small_program("lora.rank=4", *settings).state_shapes.base
    found = [base[f"layers.mlp.{site}.kernel"].values.dtype.name for site in ("down", "gate_up")]
    assert found == [down, others]


def test_before_training_it_is_the_model_of_that_seed():
    plain, adapted = (small_program("precision=fp32", *more) for more in ([], ["lora.rank=2"]))
    state = with_frozen(adapted, adapted.init(), Base.new(adapted.config, None))
    for name, x in plain.init().weights.items():
        np.testing.assert_allclose(jax.tree.leaves(state.base[name])[0], x, rtol=1e-6)
    assert not any(x.any() for name, x in state.weights.items() if name.endswith("_b"))


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block"])
def test_the_base_reads_back_with_its_rounding(recipe):
    program = small_program("lora.rank=2", f"precision={recipe}")
    base = Base.new(program.config, None)
    held = base_reader(program.skeleton, program.layout)(
        with_frozen(program, program.init(), base).base
    )
    wide = base.reader(program.layout)("layers.attention.k", 1)
    assert 0.01 < distance(held("layers.attention.k", 1), wide) < 0.04
    again = load_base(held, program.skeleton, program.layout)  # as the decoder does, for a sample
    twice = base_reader(program.skeleton, program.layout)(again)
    assert distance(twice("layers.attention.k", 1), held("layers.attention.k", 1)) < 1e-6


@pytest.fixture(scope="module")
def exact():
    return first_step("precision=fp32")


@pytest.mark.parametrize(
    "settings",
    [
        "mesh=2x2 accumulate=2 model.remat=full",
        pytest.param("mesh=2x4 rules=embed_tp model.remat=dots", marks=pytest.mark.slow),
        pytest.param(
            "mesh={replica:2,data:2,model:2} unroll=true optimizer.offload=true",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_any_way_to_run_it_gives_the_same(exact, settings):
    loss, moments = first_step("precision=fp32", *settings.split())
    if "offload" in settings:
        moments = {name: jnp.concatenate(x.pieces, x.axis) for name, x in moments.items()}
    assert loss == pytest.approx(exact[0], abs=1e-5) and distance(moments, exact[1]) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        "precision=fp8",
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                "precision=fp8_block mesh=2x2",
                "precision=fp8_current precision.fp8_head=true accumulate=2 "
                "precision.per_layer=[{layers:0,precision:bf16}]",
                "precision=bf16 lora.base=fp8",
                "precision.per_layer=[{layers:0,precision:fp8_block}] lora.base=fp8",
            )
        ),
    ],
)
def test_gradients_in_fp8_are_near_the_exact_ones(exact, settings):
    loss, moments = first_step(*settings.split())
    assert loss == pytest.approx(exact[0], rel=0.01)
    assert 0.03 < distance(moments, exact[1]) < 0.25


@pytest.mark.slow
def test_kernels_serve_sites_with_an_adapter_and_without(untried_kernels):
    settings = ["lora.sites=[q,out]", "mesh=2x1", "unroll=false"]
    plain, fused = (first_step(*settings, f"kernels={x}")[1] for x in ("xla", "pallas"))
    assert 0 < distance(fused, plain) < 0.1


def test_a_frozen_matmul_counts_twice_in_the_models_flops():
    config = small_config("lora.rank=4")
    skeleton, tokens = small_program("lora.rank=4").skeleton, config.batch_size * config.seq_len
    frozen = sum(skeleton.frozen_shapes[f"{path}.kernel"].values.size for path in skeleton.sites)
    spared = 2 * tokens * (frozen + config.model.width * config.model.vocab_size)
    least = 6 * tokens * sum(x.size for x in skeleton.weight_shapes.values())
    added = model_flops(config) - (model_flops(small_config()) - spared)
    assert added == least
