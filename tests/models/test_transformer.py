import jax
import numpy as np
import pytest

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.runs.state import is_calibrated
from fp8train.training.build import build_program
from fp8train.training.describe import parameter_count
from tests.helpers import small_program, train_steps


def numpy_llama(w, tokens, config):
    """The logits of one sequence, in float64, one head at a time, from the stored weights."""

    def norm(x, gain):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * gain

    def rotate(x):
        half = x.shape[-1] // 2
        turns = np.outer(np.arange(len(x)), config.rope_theta ** (-np.arange(half) / half))
        z = (x[:, :half] + 1j * x[:, half : 2 * half]) * np.exp(1j * turns)
        return np.hstack([z.real, z.imag, x[:, 2 * half :]])

    x = w["embedding"][tokens]
    for index in range(config.layers):
        p = {name[7:]: array[index] for name, array in w.items() if name.startswith("layers.")}
        h = norm(x, p["attention_norm.weight"])
        for head in range(config.heads):
            shared = head // (config.heads // config.kv_heads)
            q, k = rotate(h @ p["attention.q"][:, head]), rotate(h @ p["attention.k"][:, shared])
            weights = np.tril(np.exp(q @ k.T / np.sqrt(config.head_dim)))
            mixed = weights / weights.sum(-1, keepdims=True) @ h @ p["attention.v"][:, shared]
            x = x + mixed @ p["attention.out"][head]
        h = norm(x, p["mlp_norm.weight"])
        gate = h @ p["mlp.gate"]
        x = x + (gate / (1 + np.exp(-gate)) * (h @ p["mlp.up"])) @ p["mlp.down"]
    return norm(x, w["final_norm.weight"]) @ w.get("head", w["embedding"].T)


@pytest.mark.parametrize(
    "shape",
    [
        ["model.kv_heads=2"],
        ["model.width=50", "model.heads=3", "model.head_dim=7", "model.tie_embeddings=true"],
        ["model.kv_heads=1", "model.mlp_width=21", "model.remat=dots"],
        ["model.remat=full"],
    ],
)
def test_loss_and_gradients_match_a_numpy_llama(shape):
    program = small_program("precision=fp32", *shape)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(program.skeleton.split, program.state_shapes.weights)
    stored = {name: 0.25 * rng.normal(size=x.shape) for name, x in shapes.items()}
    row = rng.integers(256, size=13).astype(np.int32)

    def loss(stored):
        model = program.skeleton.assemble(program.skeleton.join(stored), {})
        return model(row[None]).losses().sum()

    def reference(stored):
        logits = numpy_llama(stored, row[:-1], program.config.model)
        return (np.log(np.exp(logits).sum(-1)) - logits[np.arange(12), row[1:]]).sum()

    with jax.numpy_rank_promotion("raise"):
        value, grads = jax.jit(jax.value_and_grad(loss))(stored)
    assert value == pytest.approx(reference(stored), rel=1e-6)
    for name, grad in jax.device_get(grads).items():
        nudge = 1e-6 * np.sign(rng.normal(size=grad.shape) * grad.std() + grad)
        up, down = (reference(stored | {name: stored[name] + s * nudge}) for s in (1, -1))
        assert (grad * nudge).sum() == pytest.approx((up - down) / 2, rel=1e-3), name


@pytest.mark.parametrize(
    ("preset", "published"),
    [("llama_1b", 1_235_814_400), ("llama_8b", 8_030_261_248), ("llama_70b", 70_553_706_496)],
)
def test_presets_have_llama_3s_parameter_counts(preset, published):
    config = load_config([f"model={preset}"]).resolved(steps=1, tokenizer_size=256)
    assert parameter_count(build_program(config, local_mesh((1, 1)))) == published


@pytest.mark.slow
def test_a_width_that_nothing_divides_trains_in_fp8_on_a_mesh():
    program = small_program("mesh=2x2", "model.width=45", "model.heads=9", "model.mlp_width=33")
    state, losses = train_steps(program, 20)
    assert losses[-1] < losses[0] - 1
    assert state.scales and is_calibrated(state)
