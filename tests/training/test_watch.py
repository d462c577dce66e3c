"""The guard's eyes, on made-up curves."""

import numpy as np
import pytest

from fp8train.config.schema import GuardConfig
from fp8train.tracking.tensors import Tensor
from fp8train.training.guard.watch import Trend, Watch

TENSORS = [Tensor("mlp.down", role, layer) for layer in range(3) for role in ("input", "gradient")]
OVERFLOW, UNDERFLOW, NOT_FINITE = range(3)


def falling(steps, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    return 1.5 + 4 * np.exp(-np.arange(steps) / 30) + rng.normal(0, noise, steps)


def watch(losses, health=None):
    """Every trouble reported, and the watch. Row n of each array is step n + 1."""
    watching, found = Watch(GuardConfig(), TENSORS, Trend(), 10), []
    for step, loss in enumerate(losses, 1):
        watching.see_loss(step, loss, skipped=not np.isfinite(loss))
        if health is not None:
            watching.see_tensors(step, health[step - 1])
        found += filter(None, [watching.trouble(step)])
    return found, watching


def healthy(steps):
    return np.tile([0.001, 0.03, 0], (steps, len(TENSORS), 1))


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_noise_and_single_bad_batches_are_no_trouble(noise):
    for seed in range(5):
        losses, health = falling(2000, noise, seed), healthy(2000)
        losses[100::97] += 5
        losses[150::211] = np.nan
        health[50::31, 2, OVERFLOW] = 0.5
        assert watch(losses, health)[0] == []


def test_lasting_underflow_is_named_once_with_its_first_step():
    health = healthy(200)
    health[49:, 3, UNDERFLOW] = 0.6
    health[52::4, 3, UNDERFLOW] = 0  # It flickers.
    (trouble,), _ = watch(falling(200), health)
    assert (trouble.since, trouble.loss) == (50, None)
    assert trouble.suspects == ((TENSORS[3], "underflow", 0.6, 50),)


def test_a_spike_and_a_slow_climb_are_both_seen():
    spike, climb = falling(600), falling(600)
    spike[299:320] += 2
    climb[300:] += np.linspace(0, 1.5, 300)
    (trouble,), _ = watch(spike)
    assert (trouble.step, trouble.since, trouble.loss, trouble.suspects) == (304, 300, "spike", ())
    assert 300 < watch(climb)[0][0].since < 500


def test_of_tensors_that_fail_together_the_first_computed_is_the_suspect():
    losses, health = falling(100), healthy(100)
    losses[59:] = np.nan
    health[59:, [1, 2, 3, 4, 5], NOT_FINITE] = 1  # all but the first layer's input
    (trouble,), _ = watch(losses, health)
    assert (trouble.step, trouble.since, trouble.loss) == (62, 60, "not finite")
    assert [suspect.tensor for suspect in trouble.suspects] == [Tensor("mlp.down", "input", 1)]


def test_calm_ends_where_a_bout_that_may_yet_last_began():
    health = healthy(100)
    assert watch(falling(100), health)[1].calm_until(100) == 100
    health[95:, 0, OVERFLOW] = 0.1
    assert watch(falling(100), health)[1].calm_until(100) == 95
