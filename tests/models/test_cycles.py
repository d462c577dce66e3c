"""A repeated pattern of layers is one loop, and computes what its layers do one by one."""

import jax
import numpy as np
import pytest

from fp8train.models import stack
from tests.helpers import batch_for, small_program, started
from tests.lora.test_step import started as adapted


@pytest.mark.parametrize(
    ("kinds", "runs"),
    [
        ("aaaa", [1]),
        ("aabaab", [3]),
        ("aaabaaab", [1, 1, 1, 1]),  # The pattern would compile as many layers.
        ("xababababa", [1, 2, 1]),
        ("aaab" * 8, [4]),
    ],
)
def test_a_pattern_is_taken_where_it_saves(kinds, runs):
    assert list(map(len, stack.cycles_of(kinds))) == runs


def test_each_layer_lies_in_one_run_of_its_kind():
    rng = np.random.default_rng(0)
    for _ in range(200):
        patterns = ([*rng.integers(3, size=rng.integers(5))] for _ in range(3))
        kinds = [kind for pattern in patterns for kind in pattern * int(rng.integers(4))]
        cycles = list(stack.cycles_of(kinds))
        in_turn = [n for cycle in cycles for repeat in zip(*cycle, strict=True) for n in repeat]
        assert in_turn == list(range(len(kinds)))
        assert all(len({kinds[n] for n in run}) == 1 for cycle in cycles for run in cycle)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "model.experts=2 model.experts_per_token=1 model.dense_layers=[0] accumulate=2",
        "lora.rank=2 lora.base=bf16 model.remat=full model.layer_embedding_width=4",
    ],
)
def test_the_loop_over_a_pattern_changes_nothing(monkeypatch, settings):
    common = ["precision=fp32", "mesh=1x1", "unroll=false", "model.layers=5", "model.width=16"]
    common += ["model.sliding_window=3", "model.full_attention_layers=[1,3]", "optimizer=sgd"]

    def two_steps(cycles):
        program = small_program(*common, *settings.split())
        assert len(program.skeleton.stack.cycles) == cycles
        state = (adapted if "lora" in settings else started)(program)
        window = program.empty_window()
        for step in range(2):
            state, window, _ = program.step(state, window, batch_for(program, step))
        return jax.device_get((state.weights, window))

    looped = two_steps(2)
    monkeypatch.setattr(stack, "_LONGEST_PATTERN", 1)
    for found, wanted in zip(*map(jax.tree.leaves, (looped, two_steps(5))), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
