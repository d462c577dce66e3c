"""The "expert" axis: any routing, what crosses it, and the grouped GEMMs in place of the loop."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fp8train.config.mesh import MeshShape
from fp8train.kernels import cast, micro_cast, swiglu
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.models.experts import Experts
from fp8train.models.mixer import LayerBuilder
from fp8train.numerics.observation import summarize
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.block import BlockScaling
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.precision.recipes.mx import MXFP8
from fp8train.precision.recipes.nvfp4 import NVFP4
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import value_and_grad
from fp8train.runs.checkpoint.manifest import read_manifest
from tests.helpers import curve, small_config

pytestmark = pytest.mark.usefixtures("shared_programs")

# Its casts run their references, since they are slow to interpret.
CASTS = [x.in_microblocks for x in (cast.CAST, swiglu.CAST, swiglu.BACKWARD_CAST)]
CASTS += [micro_cast.RECAST, cast.CAST.in_blocks]
BLACKWELLS = replace(
    Kernels.INTERPRETED, tensor_memory=True, fallbacks=frozenset(x.name for x in CASTS)
)


def passes(recipe, mesh, chosen, kernels=Kernels.XLA, width=32, inner=16, remat="none", gains=1):
    """The arrays; the result, and the gradients of tokens, gates and weights; the statistics."""
    config = small_config("model=tiny_moe", f"model.width={width}", f"model.expert_width={inner}")
    backend = Backend(Lowering.CPU, kernels, probing=False)
    experts = Experts(
        LayerBuilder(replace(config.model, remat=remat), recipe, backend, nnx.Rngs(0))
    )
    rng = np.random.default_rng(0)
    x, g = rng.standard_normal((2, *chosen.shape[:2], width), np.float32)
    x *= np.resize(np.float32(gains), (*chosen.shape[:2], 1))
    gates = rng.random(chosen.shape, np.float32)
    holder = nnx.Dict(
        experts=experts, x=nnx.Param(jnp.asarray(x)), gates=nnx.Param(jnp.asarray(gates))
    )

    def loss(own):
        y = own.experts(own.x[...], jnp.asarray(chosen), own.gates[...])
        return (y * g).sum(), y

    layout = Layout(local_mesh(MeshShape.parse(mesh)), config.rules)
    (_, y), grads, seen = layout.jit(value_and_grad(loss, has_aux=True))(holder)
    given = (x, gates, experts.gate_up.kernel[...], experts.down.kernel[...], g)
    weights = (grads["experts"][site]["kernel"][...] for site in ("gate_up", "down"))
    return given, (y, grads["x"][...], grads["gates"][...], *weights), seen


def every_expert_on_every_token(chosen, x, gates, first, second, g):
    def run(x, gates, first, second):
        gate, up = jnp.einsum("bsw,ewkm->kbsem", x, first)
        weights = (jax.nn.one_hot(chosen, len(first)) * gates[..., None]).sum(2)
        return jnp.einsum("bsem,emw,bse->bsw", jax.nn.silu(gate) * up, second, weights)

    y, pullback = jax.vjp(run, x, gates, first, second)
    return y, *pullback(g)


def routing(kind, rows, length):
    """Two choices a token, of 8. The number 8 is no expert, and expert 5 gets nothing."""
    if kind == "all to one":
        return np.broadcast_to(np.int32([3, 8]), (rows, length, 2))
    if kind == "all to one device":
        return np.broadcast_to(np.int32([2, 3]), (rows, length, 2))
    odds = np.log([8, 4, 2, 1, 1, 1e-9, 1, 1, 2])
    noise = np.random.default_rng(1).gumbel(size=(rows, length, 9))
    return np.int32(np.argsort(-odds - noise)[..., :2])


def distance(got, want):
    got, want = jax.device_get((got, want))
    return np.linalg.norm(np.float64(got) - np.float64(want)) / np.linalg.norm(np.float64(want))


@pytest.mark.parametrize(
    ("kind", "mesh", "rows"),
    [
        ("all to one device", "{data:2,expert:4}", 8),  # It takes three rounds.
        pytest.param("uneven", "{expert:2,model:2}", 2, marks=pytest.mark.slow),
        pytest.param("all to one", "{expert:8}", 8, marks=pytest.mark.slow),
        pytest.param("uneven", "{expert:4}", 1, marks=pytest.mark.slow),  # Nothing is gathered.
    ],
)
def test_any_routing_gives_the_right_values(kind, mesh, rows):
    chosen = routing(kind, rows, 48)
    given, found, _ = passes(Wide(dtype="float32"), mesh, chosen)
    for got, want in zip(found, every_expert_on_every_token(chosen, *given), strict=True):
        assert distance(got, want) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "mesh", "sizes", "error"),
    [
        (BlockScaling(), "{expert:2}", (256, 128), (0.02, 0.1)),
        (BlockScaling(), "1x1", (160, 48), (0.02, 0.1)),
        (CurrentScaling(), "1x1", (128, 48), (0.02, 0.15)),
        (Wide(), "1x1", (128, 128), (0, 0.01)),
    ],
)
def test_the_grouped_gemms_agree_with_the_loop(recipe, mesh, sizes, error):
    assert_as_the_loop(Kernels.INTERPRETED, recipe, mesh, sizes, error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "mesh", "sizes", "error"),
    [
        (MXFP8(), "{data:2}", (256, 128), (0.02, 0.1)),
        (BlockScaling(), "1x1", (160, 48), (0.02, 0.1)),
    ],
)
def test_blackwells_grouped_gemms_agree_with_the_loop(recipe, mesh, sizes, error):
    assert_as_the_loop(BLACKWELLS, recipe, mesh, sizes, error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "error"), [(CurrentScaling(), (0.02, 0.15)), (NVFP4(), (0.1, 0.4))]
)
def test_on_blackwell_an_experts_tiles_share_one_scale(recipe, error):
    """The busiest expert's last tile has only small tokens, and alone would take another."""
    chosen, gains = routing("uneven", 2, 128), np.float32([1, 1, 1, 1 / 16]).repeat(64)
    given, found, _ = passes(recipe, "1x1", chosen, BLACKWELLS, 160, 48, gains=gains)
    for got, want in zip(found, every_expert_on_every_token(chosen, *given), strict=True):
        assert error[0] < distance(got, want) < error[1]


def assert_as_the_loop(kernels, recipe, mesh, sizes, error):
    chosen = routing("uneven", 2, 128)
    given, looped, seen = passes(recipe, mesh, chosen, Kernels.XLA, *sizes)
    _, found, also = passes(recipe, mesh, chosen, kernels, *sizes, remat="full")
    exact = every_expert_on_every_token(chosen, *given)
    for got, near, want in zip(found, looped, exact, strict=True):
        assert error[0] < distance(got, want) < error[1]
        assert distance(got, near) < (0.01 if recipe.tiled else error[1])
    assert not np.any(found[3][5]) and not np.any(found[4][5])
    ours, theirs = ({site: summarize(x).amax for site, x in own.items()} for own in (also, seen))
    assert len(ours) == 2 * recipe.fp8 and optax.tree.allclose(ours, theirs, rtol=0.13)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_mesh(cli, corpus, tmp_path):
    command = ["train", "model=tiny_moe", "model.layers=1", "model.width=32", "seq_len=16"]
    command += [f"data.path={corpus}", "steps=4", "checkpoint.every=2", "log.every=1"]
    command += ["precision=fp32", "model.router_bias=true"]
    sampling = ["eval.prompt=the", "eval.sample_tokens=4"]
    assert cli(*command, *sampling, "mesh={data:2,expert:4}", "run_dir=run").code == 0
    for name, mesh in {"same": "{data:2,expert:4}", "other": "1x2"}.items():
        assert cli(*command, f"mesh={mesh}", "branch_from=run@2", f"run_dir={name}").code == 0
    first, same = (read_manifest(tmp_path / x / "checkpoints/4").arrays for x in ("run", "same"))
    assert first == same
    np.testing.assert_allclose(curve("other")[-1], curve("run")[-1], atol=1e-4)
