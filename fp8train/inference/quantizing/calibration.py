"""Finds the global scale under which a server rounds each input to NVFP4."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fp8train.inference.quantizing.candidate import Candidate
from fp8train.inference.quantizing.quantizer import InputScales
from fp8train.inference.quantizing.rows import RowSample
from fp8train.models.base import Freezing
from fp8train.models.block import Block
from fp8train.models.experts import Experts, Mixture
from fp8train.models.mixer import LayerBuilder
from fp8train.models.stored import Arrays
from fp8train.numerics import fp4
from fp8train.numerics.observation import Summary, amax_of, summarize
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState
from fp8train.precision.sites import RecipeMap


@dataclass(frozen=True, kw_only=True)
class _Observing(Recipe):
    """Rounds nothing, and observes only each input's amax. So XLA drops the backward pass."""

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, **how: Any
    ) -> tuple[Operand, Summary]:
        zero = jnp.zeros(())
        amax = amax_of(x) if role is Role.INPUT else zero
        return Operand(x.astype(self.dtype)), Summary(amax, zero, zero, zero, zero)


class _AlsoUngated(nnx.Module):
    """Runs experts with gates of 1 too: ours come before the last projection, a server's after."""

    def __init__(self, experts: Experts) -> None:
        self.wrapped = experts

    def __call__(self, x: jax.Array, chosen: jax.Array, gates: jax.Array, after: Any) -> jax.Array:
        ungated = self.wrapped(x, chosen, jnp.ones_like(gates), after)
        return self.wrapped(x, chosen, gates, after) + 0 * ungated


@dataclass(frozen=True)
class _Calibrating(Freezing):
    def convert(self, block: Block, layer: LayerBuilder, recipes: RecipeMap) -> None:
        super().convert(block, layer, recipes)
        if isinstance(block.mlp, Mixture):
            block.mlp.experts = _AlsoUngated(block.mlp.experts)  # type: ignore[assignment]


def calibrate(candidate: Candidate, sample: RowSample) -> InputScales:
    """Return the largest power of two under which each input of the wide model fits NVFP4.

    That is the scale that `nvfp4_forward` takes from each batch. A layer's experts share theirs,
    since an expert may get few of these tokens, or none.
    """
    config = candidate.blueprint.config
    # The experts observe in their backward pass, which therefore runs.
    config = replace(config, remat="full" if config.experts else "none", expert_capacity=None)
    blueprint = replace(candidate.blueprint, config=config, tuning=_Calibrating())
    skeleton = candidate.skeleton_of(replace(blueprint, recipe=_Observing()))

    @candidate.layout.jit
    def peaks(weights: Arrays, rows: jax.Array) -> Arrays:
        def run(probes: Arrays) -> jax.Array:
            model = skeleton.assemble(weights, {}, probes, probing=True)
            return model(rows).hidden.sum(dtype=jnp.float32)

        seen = jax.grad(run)(skeleton.probes())
        amax = {path: summarize(x).amax[..., Role.INPUT] for path, x in seen.items()}
        return {path: x.reshape(len(x), -1).max(1) for path, x in amax.items()}

    found = [jax.device_get(peaks(candidate.weights(), x)) for x in candidate.batches(sample)]
    amax = {path: np.max([own[path] for own in found], axis=0) for path in found[0]}
    outer = jax.jit(lambda amax: jax.tree.map(fp4.binary_outer_scale, amax))(amax)
    return {path: 1 / np.asarray(x) for path, x in outer.items()}
