"""The "context" axis splits each row, evens out the work, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.context_balance import pairs_by_device
from fp8train.config.mesh import MeshShape, Rules
from fp8train.data import flags
from fp8train.errors import UsageError
from fp8train.kernels import attention, delta_rule
from fp8train.kernels.attention_forms import MASKED_CUDNN, PALLAS, _trial_inputs, cudnn_attention
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.context import delayed, per_part
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.parallel.memory import peak_bytes
from fp8train.parallel.placement import shard_bytes
from fp8train.precision.backend import Backend
from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import Sketches, estimate
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.report import compile_step, read_program
from fp8train.training import fitting
from fp8train.training.inputs import without_data
from tests.helpers import SMALL, prose, read_metrics, small_program
from tests.kernels.test_flash import documents

RULES = Rules(batch=("data",), heads=("model",))


def layout_of(mesh):
    return Layout(local_mesh(MeshShape.parse(mesh)), RULES)


def with_gradients(function):
    def both(g, *arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(g)

    return both


def textbook(q, k, v, sinks, reach):
    """Attention from the whole matrix of scores, with the sinks as one more column."""
    behind = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    visible = ((behind >= 0) & (behind <= reach[:, :, None]))[:, None, None]
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / q.shape[-1] ** 0.5
    weights = jnp.where(visible, jnp.exp(scores), 0)
    weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks)[None, :, :, None, None]
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v)


@pytest.mark.parametrize(
    ("mesh", "heads", "group", "packed", "window", "form"),
    [
        ("{data:2,context:2,model:2}", 8, 1, True, None, None),  # by key head, in two halves
        ("{context:4}", 2, 4, False, 9, None),  # by both kinds of head, in two halves
        ("{context:8}", 2, 3, False, None, None),  # in four stripes
        ("{context:6}", 1, 2, True, 20, None),  # in three
        pytest.param("{context:4}", 1, 2, True, None, PALLAS, marks=pytest.mark.slow),
    ],
)
def test_attention_and_its_gradients(mesh, heads, group, packed, window, form, monkeypatch):
    """The rows take several blocks of queries, and most of the meshes do not divide them."""
    monkeypatch.setattr(attention, "BLOCK", 8)
    rng, length = np.random.default_rng(0), 202
    shapes = [(heads, group, 4), (heads, group, 8), (heads, 8), (heads, 4)]
    arrays = [rng.normal(size=(2, length, *x)).astype("f4") for x in shapes]
    arrays.append(rng.normal(size=(heads, group)).astype("f4"))
    positions = documents(rng, 2, length, 40 if packed else 1e9)
    backend = Backend(Lowering.CPU, Kernels.INTERPRETED, (form,) if form else ())

    def split(q, k, v, sinks):
        return backend.attend(q, k, v, positions if packed else None, window, sinks)

    reach = np.minimum(positions, window or length)
    wanted = jax.jit(with_gradients(lambda *x: textbook(*x, reach)))(*arrays)
    for got, want in zip(layout_of(mesh).jit(with_gradients(split))(*arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=3e-5)


def test_the_masks_that_cudnn_gets_for_a_stripe_and_the_inputs_of_its_trial():
    shapes = [(1, 96, 2, 2, 8), (1, 288, 2, 8), (1, 288, 2, 8), (1, 96)]
    q, k, v, reach = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    (*sides, _, reach), _ = _trial_inputs(64, q, k, v, None, reach, window=None)
    q, k, v = (np.random.default_rng(n).normal(size=x.shape) for n, x in enumerate(sides))
    assert k.shape[1] == 3 * q.shape[1] == 3 * reach.shape[1] < 288

    def masked(q, k, v, mask, _):
        return jax.nn.dot_product_attention(q, k, v, mask=mask)

    whole = textbook(q.repeat(3, 1), k, v, np.full((2, 2), -np.inf), reach.repeat(3, 1))
    for form in (jax.tree_util.Partial(cudnn_attention, attend=masked), MASKED_CUDNN.reference):
        found = jax.jit(lambda *x: form(*x, None, reach, window=None))(q, k, v)  # noqa: B023
        np.testing.assert_allclose(found, whole[:, 2::3], atol=1e-5)


@pytest.mark.parametrize(("mean", "window"), [(1e9, None), (100, None), (1e9, 50)])
def test_no_device_has_more_scores_than_another(mean, window):
    """In consecutive parts, the last device of a plain row would have 1.9 times the mean."""
    positions = documents(np.random.default_rng(0), 1, 1024, mean)
    total = 2 * (np.minimum(positions, window or 1024) + 1).sum()
    pairs = pairs_by_device(8, 1, 2, positions, window)
    assert pairs.sum() == total and pairs.max() < 1.02 * pairs.mean()


def test_the_delta_rule_carries_its_state_across_devices():
    """Memories are long, so that the last device reads what the first one wrote."""
    rng, axes = np.random.default_rng(0), ("batch", "length", "heads", None, None)
    g, v, q, k = (rng.normal(size=(2, 400, 1, *x)) for x in [(2, 3), (2, 3), (4,), (4,)])
    decay, rate = (rng.uniform(0, most, (2, 400, 1, 2)) for most in (0.004, 0.02))
    arrays = [x.astype("f4") for x in (g, q, k / 2, v, -decay, rate)]
    starts = np.isin(np.arange(800).reshape(2, 400), [0, 400, 480, 650])

    def split(*arrays):
        def local(*own):
            return delta_rule.in_chunks(delta_rule.Updates(*own), Lowering.CPU, ("context",))[:1]

        given = [(x, axes[: x.ndim]) for x in (*arrays, starts)]
        return per_part(local, given, [(v.shape, axes)])[0]

    def by_token(*arrays):
        def one(state, token):
            return delta_rule.one_token(delta_rule.Updates(*token), state)[::-1]

        tokens = [x.swapaxes(0, 1)[:, :, None] for x in (*arrays, starts)]
        return jax.lax.scan(one, jnp.zeros((2, 1, 2, 4, 3)), tokens)[1][:, :, 0].swapaxes(0, 1)

    found = layout_of("{context:5}").jit(with_gradients(split))(*arrays)
    for got, want in zip(found, jax.jit(with_gradients(by_token))(*arrays), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("length", [8, 21])
def test_a_delay_reaches_across_parts_that_are_shorter_than_it(length):
    x = np.arange(1, 2 * length + 1).reshape(2, length)
    found = layout_of("{context:4}").jit(lambda x: delayed(x, ("batch", "length"), 3))(x)
    padded = np.pad(x, [(0, 0), (3, 0)])
    np.testing.assert_array_equal(found, [padded[:, n : n + length] for n in range(4)])


def test_weights_are_sharded_as_along_data():
    sizes = [
        shard_bytes(small_program("model=tiny_moe", f"mesh={mesh}").state_shapes)
        for mesh in ("{data:2,context:4}", "8x1", "2x1")
    ]
    assert sizes[0] == sizes[1] < sizes[2] / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("seq_len=130", r'seq_len=130 does not split over the 4 .* "context" .* Use 128 or 132\.'),
        ("seq_len=3", r"Use 4\.$"),
        ("precision=scalify", 'scalify has no scales for what crosses the mesh axis "context"'),
        ("model=mlp", "model=mlp has no rows to split"),
    ],
)
def test_what_the_axis_cannot_split_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(["mesh={data:2,context:4}", settings])


def test_a_length_that_is_auto_suits_the_axis():
    least = ["batch_size=1", "model.remat=full"]  # Only shorter rows can save more memory.
    config = load_config(["mesh={context:3}", "seq_len=auto", "model.context=1000", *least])
    assert fitting.row_length(config, 10**9, 500).seq_len == 513
    longest = fitting.row_length(config, 10**9, 5000)
    assert longest.seq_len == 999
    assert fitting.smaller(longest, {}).seq_len == 384


def test_plan_tries_the_axis_for_long_rows_where_it_works():
    def tried(*overrides):
        found = read_request(["model=llama_1b", "batch_size=8", *overrides], 8).space.candidates(8)
        return {x.shape.context for x in found}, "attention" in {x.remat for x in found}

    assert tried("seq_len=8192") == ({1}, False)
    assert tried("seq_len=12288") == ({1, 2, 4}, True)
    assert tried("seq_len=12288", "precision=scalify")[0] == {1}


@pytest.mark.slow
def test_plan_fits_rows_of_a_million_tokens_and_its_sketch_agrees():
    settings = ["model=llama_70b", "seq_len=1048576", "batch_size=8", "model.remat=attention"]
    space = read_request([*settings, "rules=fsdp_tp", "accumulate=1"], 512).space
    (split,) = (x for x in space.candidates(512) if x.shape == MeshShape(data=8, context=64))
    exact, sketched = estimate(space, split), estimate(space, split, Sketches(space, [split]))
    assert exact.fits and not exact.caveats
    # Each layer keeps its input and attention's result, in two bytes.
    assert exact.memory.activations == pytest.approx(80 * 16384 * 8192 * 4, rel=0.03)
    assert sketched.memory.peak == pytest.approx(exact.memory.peak, rel=0.05)
    assert sketched.seconds == pytest.approx(exact.seconds, rel=0.03)


@pytest.mark.slow
def test_twenty_steps_of_every_mixer_on_packed_rows_agree_with_one_device():
    model = "model=tiny_latent model.layers=3 model.mixers=[deltanet,latent,attention] "
    model += "model.kv_heads=1 model.heads=2 model.sliding_window=5 model.attention_sinks=true "
    model += "model.experts=4 model.experts_per_token=2 model.dense_layers=[0,1]"
    entries = np.frombuffer(prose(20 * 8 * 33).encode(), np.uint8).astype(np.int32)
    entries[np.random.default_rng(0).random(len(entries)) < 0.06] |= flags.FIRST | flags.UNSCORED

    def losses(*settings):
        own = ["precision=fp32", "seq_len=32", "data.pack=true", *model.split(), *settings]
        program = small_program(*own)
        state, window = program.init(), program.empty_window()
        for rows in entries.reshape(20, -1):
            state, window, metrics = program.step(state, window, program.place(rows))
            yield float(metrics.loss)

    wanted = list(losses())
    assert wanted[-1] < wanted[0] - 1
    split = losses("mesh={data:2,context:4}", "model.remat=attention")
    np.testing.assert_allclose(list(split), wanted, atol=1e-4)


@pytest.mark.slow
def test_a_run_evaluates_and_resumes_with_and_without_the_axis(cli, corpus):
    run = [*SMALL, "model.layers=1", "precision=fp32", f"data.path={corpus}", "log.every=1"]
    run += ["eval.every=2", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    legs = [("whole", "1x1", 6), ("run", "1x1", 2), ("run", "{context:4}", 4), ("run", "1x1", 6)]
    for name, mesh, steps in legs:
        outcome = cli("train", *run, f"run_dir={name}", f"mesh={mesh}", f"steps={steps}")
        assert outcome.code == 0, outcome.err
    assert "resumed at step 4" in outcome.out
    for key, count in (("loss", 6), ("val_loss", 3)):
        got, want = ([x[key] for x in read_metrics(name) if key in x] for name in ("run", "whole"))
        assert len(got) >= count and got == pytest.approx(want, abs=1e-5)


@pytest.mark.slow
def test_stripes_on_h100s_share_the_work_and_hold_no_scores(cuda_extra):
    length, sizes = 32768, ["model.layers=1", "model.width=256", "model.heads=2", "batch_size=1"]
    settings = [*sizes, f"seq_len={length}", "mesh={context:4}", "model.remat=attention"]
    program, step = compile_step(without_data(load_config([*settings, "precision=bf16"])))
    report, found = read_program(program, hlo := step.as_text()), list(instructions(hlo))
    assert "attention in Pallas" in report["kernels"]
    # Two matmuls forward, with none repeated, and five backward, each on half of the scores.
    assert sum(x.flops for x in found if x.is_attention) == 7 * length**2 * 256 // 4
    assert peak_bytes(step) < length**2 // 4
    assert "attention's heads" in {x["carries"] for x in report["collectives"]}
