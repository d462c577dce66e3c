import sys

import pytest

from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.registry import MIXERS, OBJECTIVES
from fp8train.config.schema import OptimizerConfig
from fp8train.models.family import FAMILIES
from fp8train.optim.registry import OPTIMIZERS
from fp8train.precision.recipe import RECIPES
from fp8train.tracking.tracker import TRACKERS
from tests.training.conftest import tiny  # noqa: F401


def _unload():
    for registry in (FAMILIES, MIXERS, OBJECTIVES, OPTIMIZERS, RECIPES, TRACKERS):
        for name in registry.added():
            del registry._entries[name]
            OptimizerConfig.variants.pop(name, None)
            ObjectiveConfig.variants.pop(name, None)
    for name in [name for name in sys.modules if name.startswith(("examples.plugins.", "mine"))]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def unload(monkeypatch):
    """Call it to be as a new process would: with no plugin loaded."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    _unload()
    yield _unload
    _unload()
