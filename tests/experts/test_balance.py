"""A capacity, balancing by bias, and how the loads and an expert's trouble are shown."""

import json
from dataclasses import asdict

import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.models.routing import route
from fp8train.numerics.observation import Summary
from fp8train.precision.sites import Site
from fp8train.tools.compare.suspects import suspects
from fp8train.tools.report.runs import LoggedRun
from fp8train.tracking.statistics import scale_statistics
from fp8train.tracking.tracker import Record, RunInfo
from fp8train.tracking.trackers.tensorboard import Board
from tests.experts.test_layer import MOE
from tests.helpers import SMALL, batch_for, read_metrics, scalars, small_config, small_program

pytestmark = pytest.mark.usefixtures("shared_programs")


def test_a_capacity_drops_the_latest_of_each_row_and_counts_them():
    model = small_config(*MOE, "model.experts_per_token=1").model
    wanted = np.array([[0, 0, 1, 0, 0, 2, 0, 3], [1, 1, 1, 1, 0, 0, 0, 0]])
    real = jnp.array([[True] * 8, [True] * 4 + [False] * 4])
    chosen, _, load = route(9 * jnp.eye(4)[wanted], None, real, model, capacity=1.5)
    assert chosen[..., 0].tolist() == [[0, 0, 1, 0, 4, 2, 4, 3], [1, 1, 4, 4, 4, 4, 4, 4]]
    assert load.tokens.tolist() == [5, 5, 1, 1] and load.dropped.tolist() == [2, 2, 0, 0]


def test_a_bias_moves_the_choice_and_no_gate():
    model, logits = small_config(*MOE).model, jnp.log(jnp.float32([[[4, 3, 2, 1]]]))
    chosen, gates, _ = route(logits, jnp.float32([0, -9, 0, 0]), None, model)
    assert chosen.tolist() == [[[0, 2]]]
    np.testing.assert_allclose(gates, [[[4 / 6, 2 / 6]]], rtol=1e-6)


def test_the_bias_follows_the_loads_alone_and_evens_them_with_no_loss():
    still = ["optimizer.lr=1e-5", "optimizer.weight_decay=10"]  # The router all but stays.
    biased = ["model.router_bias=true", "model.bias_rate=0.1"]
    program = small_program(*MOE, "precision=fp32", *biased, *still)
    state, name, loads = program.init(), "layers.mlp.bias", []
    state = state._replace(weights=state.weights | {name: state.weights[name].at[:, 0].set(1)})
    for step in range(12):
        before = np.asarray(state.weights[name])
        state, _, metrics = program.step(state, {}, batch_for(program, step))
        moved = 0.1 * np.sign(1 - np.asarray(metrics.loads))
        np.testing.assert_allclose(state.weights[name], before + moved, atol=1e-6)
        assert metrics.others["balance_loss"] == 0
        loads.append(metrics.loads[:, 0].max())
    assert loads[0] == 2 and loads[-1] < 1.5


@pytest.mark.slow
def test_loads_and_drops_reach_the_console_tensorboard_and_the_report(cli, corpus, tmp_path):
    command = ["train", *MOE, *SMALL, f"data.path={corpus}", "steps=4", "mesh=1x1"]
    command += ["model.expert_capacity=0.5", "precision=fp32"]
    outcome = cli(*command, "log.every=2", "run_dir=run")
    assert cli(*command, "log.every=1", "run_dir=each").code == outcome.code == 0
    rows, each = read_metrics("run"), [row["dropped_tokens"] for row in read_metrics("each")]
    assert [row["dropped_tokens"] for row in rows] == [sum(each[:2]), sum(each[2:])]
    assert min(each) >= 2 * 8 * 16  # half of the choices, in two layers
    assert "a capacity of 0.5x" in outcome.out and f"dropped {sum(each[2:]):,}" in outcome.out
    logged = [
        x[-1].value for n, x in scalars(tmp_path / "run").items() if n.startswith("expert_load")
    ]
    assert len(logged) == 8 and np.mean(logged) == pytest.approx(1)
    assert max(logged) == pytest.approx(rows[-1]["expert_load"])
    assert cli("report", "run", "--out", "page.html").code == 0
    assert (
        f"{sum(each):,} choices of an expert were dropped" in (tmp_path / "page.html").read_text()
    )


def test_compare_names_the_expert_whose_tensor_overflows(tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(asdict(small_config(*MOE))))
    board, ones = Board(RunInfo(tmp_path, {}, 0)), np.ones((2, 4, 3), np.float32)
    sites = {"layers.mlp.experts.down": Site("mlp.experts.down", (0, 1), ())}
    for step, (expert, count) in enumerate([(1, 5), (3, 40), (1, 10)], 1):
        overflows = 0 * ones
        overflows[1, expert, 2] = count
        window = {"layers.mlp.experts.down": Summary(ones, overflows, 0 * ones, 100 * ones, ones)}
        board.log(Record(step, {"loss": 1.0}, scale_statistics(window, {}, sites)))
    board.close()
    (found,) = suspects([LoggedRun(tmp_path)], harmful=False)
    assert found.name == "mlp.experts.down/gradient/layer_01/expert_003"
