"""`optimizer.offload` gives the same results or is refused, for every optimizer in Optax."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest

from fp8train.config.schema import OptimizerConfig
from fp8train.errors import UsageError
from fp8train.optim import optimizer
from fp8train.optim.offload import Offloaded
from fp8train.optim.offload_pieces import Offloading

CONFIG = OptimizerConfig(lr=0.01, clip_norm=None, offload=True)
SHAPES = {"embedding": (4, 130), "layers.a.kernel": (2, 130, 130), "final_norm.weight": (5,)}


def builders():
    for module in (optax, optax.contrib):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            given = inspect.signature(function).parameters
            needed = {key for key, x in given.items() if x.default is x.empty}
            if "learning_rate" in given and needed <= {"learning_rate"}:
                yield name, function


def trained(update, state, weights, grads):
    step = jax.jit(lambda *given: update(*given))  # a new function, for each optimizer
    for own in grads:
        weights, state = step(weights, state, own)
    return weights


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_optimizer(monkeypatch):
    rng, accepted, refused = np.random.default_rng(1), set(), set()
    weights, *grads = (
        {n: np.float32(rng.normal(1, size=x)) for n, x in SHAPES.items()} for _ in range(25)
    )

    def update(weights, state, grads):
        return optimizer.apply_gradients(
            CONFIG, weights, state, grads, grad_norm=1.0, rate=0.01, model=optimizer.ModelInfo({})
        )

    for name, build in builders():
        made = build(learning_rate=0.01)
        monkeypatch.setattr(optimizer.OPTIMIZERS, "find", lambda *_, made=made: lambda *_: made)
        try:
            Offloaded.check(CONFIG)
        except UsageError:
            refused.add(name)
            continue
        accepted.add(name)
        offloading = Offloading({n: jax.ShapeDtypeStruct(x, "f4") for n, x in SHAPES.items()})
        whole = trained(update, made.init(weights), weights, grads)
        state = jax.jit(offloading.to_host)(made.init(weights))
        apart = trained(functools.partial(offloading.update, update), state, weights, grads)
        for key in SHAPES:
            np.testing.assert_allclose(apart[key], whole[key], rtol=1e-4, atol=1e-5, err_msg=name)
    assert {"adamw", "lion", "rmsprop", "schedule_free_adamw"} <= accepted
    assert {"prodigy", "dadapt_adamw", "dog", "lamb", "adafactor"} <= refused
