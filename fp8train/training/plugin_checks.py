"""Traces a plugin's mixer or objective on small shapes, and names any method that is at fault."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fp8train.config.registry import MIXERS, OBJECTIVES
from fp8train.errors import UsageError, first_line
from fp8train.kernels.lowering import Lowering
from fp8train.models.layers import RMSNorm
from fp8train.models.mixer import LayerBuilder
from fp8train.models.packed import PLAIN, Places
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import ROLES
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.wide import Wide
from fp8train.training.objective import Objective

_ROWS, _LENGTH, _CAPACITY = 2, 5, 7
# The keys that a row of metrics.jsonl has already.
_TAKEN = {"step", "grad_norm", "lr", "step_seconds", "tokens_per_second", "skipped_steps"}


class _Broken(Exception):
    """What a method should have done."""


def check_plugins(objective: Objective) -> None:
    """Raise a `UsageError` if a plugin that the config selects breaks its protocol."""
    config = objective.config
    mixers = getattr(config.model, "layer_mixers", [])
    for name in (name for name in MIXERS.added() if name in mixers):
        jax.eval_shape(lambda name=name: _check_mixer(name, objective, mixers.index(name)))
    if config.objective.name in OBJECTIVES.added():
        _check_objective(objective)


@contextlib.contextmanager
def _method(owner: str, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except _Broken as error:
        raise UsageError(f"{owner}: its method {name} must {error}.") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(f"{owner}: its method {name} failed with {cause}.") from error


def _expect(holds: Any, duty: str) -> None:
    if not holds:
        raise _Broken(duty)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def _starts_with(shape: tuple[int, ...], tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(np.shape(x)[: len(shape)] == shape for x in leaves)


def _is_pair(x: Any) -> bool:
    return isinstance(x, tuple) and len(x) == 2


def _check_mixer(name: str, objective: Objective, layer: int) -> None:
    config: Any = objective.config.model
    cls, owner = MIXERS.find(name, "model.mixers"), f"the mixer {name}"
    recipe = Wide(dtype=objective.recipe.dtype)
    with _method(owner, "variant"):
        hash(variant := cls.variant(config, layer))
    with _method(owner, "__init__"):
        mixer = cls(LayerBuilder(config, recipe, Backend(Lowering.CPU), nnx.Rngs(0), variant))
        for path, x in nnx.to_flat_state(nnx.state(mixer)):
            declared = type(x) is nnx.Param and x.get_metadata().get("role") in ROLES
            _expect(declared, f"make {path[-1]} an nnx.Param with a role: {', '.join(ROLES)}")

    def project(rows: int, length: int, *, marked: bool = True) -> tuple[Any, Any, Places]:
        x, zeros = jnp.zeros((rows, length, config.width), recipe.dtype), jnp.zeros((rows, length))
        places = Places(zeros.astype("int32"), zeros == 0) if marked else PLAIN
        with _method(owner, "project"):
            found = mixer.project(x, RMSNorm(config.width, config), places)
            fits = _is_pair(found) and _starts_with((rows, length), found[0])
            _expect(fits and _shapes(found[1]) == _shapes(x), "return arrays by token, and then x")
        return found[0], found[1], places

    for marked in (False, True):
        projected, x, places = project(_ROWS, _LENGTH, marked=marked)
        with _method(owner, "mix"):
            mixed = mixer.mix(projected, places)
            fits = isinstance(mixed, jax.Array) and _starts_with((_ROWS, _LENGTH), mixed)
            _expect(fits, "return one array, with an entry for each token")
        with _method(owner, "output"):
            fits = _shapes(mixer.output(mixed, places)) == _shapes(x)
            _expect(fits, f"return rows x tokens x {config.width}, in {recipe.dtype}")
    with _method(owner, "new_cache"):
        cache, empty = (mixer.new_cache(n, _CAPACITY, recipe.dtype) for n in (_ROWS, 1))
        _expect(_starts_with((_ROWS,), cache), "return arrays with an entry for each slot")
    projected, _, places = project(_ROWS, 1)
    with _method(owner, "decode"):
        found = mixer.decode(projected, places._replace(cursor=jnp.int32(0)), cache)
        wanted = _shapes((mixed[:, :1], cache))
        _expect(_shapes(found) == wanted, "return what mix would, and a cache of the same shapes")
    projected, _, places = project(1, _LENGTH)
    with _method(owner, "prefill"):
        found = mixer.prefill(projected, places, empty)
        fits = _is_pair(found) and _shapes(found[0]) == _shapes(mixed[:1])
        _expect(fits, "return what mix would, and a cache")
    with _method(owner, "insert"):
        inserted = mixer.insert(cache, found[1], jnp.int32(0), jnp.int32(0))
        _expect(_shapes(inserted) == _shapes(cache), "return a cache of the same shapes")


def _check_objective(objective: Objective) -> None:
    owner = f"the objective {objective.config.objective.name}"
    wide = replace(objective.blueprint, recipe=Wide(dtype=objective.recipe.dtype))
    skeleton = Skeleton(wide, Backend(Lowering.CPU))
    rows = np.zeros((_ROWS, objective.row_length), np.int32)
    with _method(owner, "batch"):
        batch = objective.batch(rows)
        fits = all(isinstance(x, np.ndarray) for x in jax.tree.leaves(batch))
        _expect(fits and _starts_with((_ROWS,), batch), "return NumPy arrays with an entry a row")
    with _method(owner, "second_model"):
        shapes = objective.array_shapes(skeleton)

    def passes(weights: Any, batch: Any, rows: jax.Array) -> None:
        scales = skeleton.first_scales()
        with _method(owner, "scored_share"):
            share = objective.scored_share(jax.tree.map(lambda x: x[None], batch))
            _expect(jnp.ndim(share) == 0, "return one number")

        def loss(trained: Any) -> jax.Array:
            model = skeleton.assemble(weights | trained, scales)
            found = objective.whole_loss(model, batch, share, weights)
            fits = _is_pair(found) and isinstance(found[1], dict) and "loss" in found[1]
            scalars = all(jnp.ndim(x) == 0 for x in jax.tree.leaves(found))
            _expect(fits and scalars, 'return a scalar, and a dictionary of scalars with a "loss"')
            _expect(not (taken := _TAKEN & set(found[1])), f"not name a metric {min(taken or [0])}")
            return found[0]

        with _method(owner, "loss"):
            jax.grad(loss)({name: weights[name] for name in skeleton.parameters})
        with _method(owner, "scores"):
            scores = objective.scores(skeleton.assemble(weights, scales), rows)
            fits = isinstance(scores, dict) and "loss" in scores
            _expect(fits and _starts_with(rows[:, 1:].shape, scores), 'give each target a "loss"')

    jax.eval_shape(passes, shapes, batch, rows)
