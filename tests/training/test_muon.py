"""Muon against NumPy, on meshes, and through a checkpoint."""

import jax
import numpy as np
import pytest

from fp8train.costs.api import roofline
from tests.helpers import batch_for, small_program, through_the_host, train_steps
from tests.inference.test_bad_input import refused
from tests.plugins.test_optimizers import bits

pytestmark = pytest.mark.usefixtures("shared_programs")
MUON = ["optimizer=muon", "precision=fp32", "model.kv_heads=2"]
PLAIN = ["optimizer.schedule=constant", "optimizer.warmup_steps=0", "optimizer.clip_norm=null"]
EXPERTS = ["model.experts=4", "model.experts_per_token=2", "model.expert_width=16"]


def orthogonal(matrix):
    """The iteration acts on each singular value by itself."""
    u, s, vt = np.linalg.svd(np.float64(matrix), full_matrices=False)
    s /= np.linalg.norm(s) or 1
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt


@pytest.mark.parametrize("settings", [[], pytest.param(EXPERTS, marks=pytest.mark.slow)])
def test_two_steps_against_numpy(settings):
    program = small_program(*MUON, *PLAIN, "optimizer.lr=0.01", *settings)
    skeleton, state, first, second = program.skeleton, program.init(), {}, {}
    slopes = program.jit(lambda w, rows: program.gradients(w, {}, rows, probing=False)[1])
    for step in (1, 2):
        batch = batch_for(program, step)
        grads, before = jax.device_get(
            list(map(skeleton.split, (slopes(state.weights, batch), state.weights)))
        )
        state = program.step(state, {}, batch)[0]
        for name, after in skeleton.split(state.weights).items():
            g, part = np.float64(grads[name]), skeleton.parts[name]
            if part.inputs and part.layers:
                first[name] = 0.95 * first.get(name, 0) + g
                own = part.shape[part.by_expert :]
                rows, columns = np.prod(own[: part.inputs]), np.prod(own[part.inputs :])
                each = (g + 0.95 * first[name]).reshape(-1, rows, columns)
                want = (
                    0.2
                    * max(rows, columns) ** 0.5
                    * np.reshape(list(map(orthogonal, each)), g.shape)
                )
            else:
                first[name] = 0.9 * first.get(name, 0) + 0.1 * g
                second[name] = 0.95 * second.get(name, 0) + 0.05 * g * g
                want = (
                    first[name]
                    / (1 - 0.9**step)
                    / (np.sqrt(second[name] / (1 - 0.95**step)) + 1e-8)
                )
            want += 0.1 * before[name] * (not name.endswith("norm.weight"))
            got = (before[name] - after) / 0.01
            assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ([], "mesh={replica:2,data:2,model:2} rules=fsdp optimizer.offload=true"),
        (EXPERTS, "mesh={data:2,expert:2,model:2}"),
    ],
)
def test_a_mesh_gives_the_same_losses_and_the_state_comes_back(model, settings):
    program = small_program(*MUON, *model, *settings.split())
    state, losses = train_steps(program, 6)
    np.testing.assert_allclose(losses, train_steps(small_program(*MUON, *model), 6)[1], atol=1e-4)
    if not program.config.optimizer.offload:
        assert bits(through_the_host(program, state)) == bits(state)


@pytest.mark.parametrize("settings", ["mesh=4x2", "mesh=8x1 rules=dp"])
def test_no_device_repeats_anothers_work(settings):
    def flops(*more):
        program = small_program(*MUON, "model.layers=8", *more)
        step = program.layout.active()(program._step)
        cost = roofline(step)(program.state_shapes, {}, program.batch_shape)[1]
        return sum(cost.by_scope(1)["optimizer"].matmul_flops.values())

    assert 8 * flops(*settings.split()) == flops() > 0


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("precision=scalify", "under scalify"),
        ("model=mlp", "has none"),
        ("optimizer.iterations=0", "from 1 to 32"),
    ],
)
def test_bad_settings(cli, setting, cause):
    refused(cli("train", "optimizer=muon", setting), cause)
