"""What XLA makes of the engine: nothing the size of the cache, or of a weight, is ever copied."""

import math

import jax
import pytest

from benchmarks.in_place import cache_faults
from fp8train.config.model import ModelConfig
from fp8train.decoding.decoder import DecoderWeights
from fp8train.decoding.engine import Engine, Feed
from fp8train.models import ring
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.devices import local_mesh
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.precision.recipes.wide import Wide
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.target import compile_only_mesh


def described(engine, axes, shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=engine.layout.sharding(axes, shape))


def compiled_step(engine):
    """Of a model of one layer, from shapes alone."""
    decoder = engine.decoder
    parts = decoder.skeleton.parts.values()
    every = {x.name: x._replace(layers=()).abstract("float32", engine.layout) for x in parts}
    own = {name: every.pop(name) for name in list(every) if name.startswith("layers.")}
    ends = every
    if decoder.transposes("head"):
        ends["head"] = described(engine, ("vocab", "hidden"), ends["head"].shape[::-1])
    prepare = decoder.kinds[0].prepare.lower(own, {}).compile()
    layer = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        prepare.out_info,
        prepare.output_shardings,
    )
    weights = DecoderWeights(ends, [layer])
    return engine.generate.lower(weights, engine.state_shapes, Feed.idle(engine.slots)).compile()


def moves_a_weight(program, size):
    """Whether it transposes or copies an array of `size` numbers or more."""
    moves = (op for op in instructions(program.as_text()) if op.opcode in ("copy", "transpose"))
    return any(math.prod(op.results[0].shape) >= size for op in moves)


@pytest.mark.parametrize("slots", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_cpu_reads_each_weight_where_it_lies(slots):
    model = ModelConfig(layers=1, width=256, heads=4, kv_heads=2).resolved(16)
    engine = Engine(
        TransformerBlueprint(model, Wide()), local_mesh((1, 1)), slots=slots, capacity=8
    )
    assert not moves_a_weight(compiled_step(engine), 256**2)


@pytest.mark.parametrize(
    ("mesh", "group", "recipe", "dtype"),
    [
        ((1, 8), 1, Wide(), ring.BF16),
        pytest.param((2, 4), 4, CurrentScaling(), ring.FP8, marks=pytest.mark.slow),
    ],
    ids=["bf16", "fp8"],
)
def test_a_full_size_cache_is_written_in_place_on_8_h100s(cuda_extra, mesh, group, recipe, dtype):
    sizes = {"heads": 40 * group, "kv_heads": 40, "head_dim": 128, "mlp_width": 4096}
    model = ModelConfig(layers=1, width=1024, **sizes).resolved(256)
    devices = compile_only_mesh(load_config().hardware, mesh)
    engine = Engine(
        TransformerBlueprint(model, recipe), devices, slots=96, capacity=2048, cache_dtype=dtype
    )
    state = engine.state_shapes
    assert state.layers[0].keys.data.shape == (96, 40, 2048, 128)

    step = compiled_step(engine)
    assert cache_faults(step, state.layers) == []
    assert step.as_text().count("__cublas$lt$matmul$f8") == 4 * recipe.fp8

    prompt = jax.tree.map(
        lambda x: described(
            engine, (None, "heads", None, None), (1, 40, 1024, x.shape[-1]), x.dtype
        ),
        state.layers,
    )
    assert cache_faults(engine.insert.lower(state, prompt, 0).compile(), state.layers) == []
    undonated = engine.layout.jit(engine.with_prompt).lower(state, prompt, 0).compile()
    assert {"copy", "not aliased"} <= set(cache_faults(undonated, state.layers))
