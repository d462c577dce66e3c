"""The small wide parts of a layer: norms, gates' dots, and the activations of a gated MLP."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fp8train.config.model import ModelConfig
from fp8train.kernels import swiglu
from fp8train.precision.prologue import Norm

Halves = Float[Array, "batch seq 2 mlp"]


class RMSNorm(nnx.Module):
    """RMSNorm over the last axis. A `Linear` can take it in, as its `prologue`."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        self.prologue, self.offset = Norm(config.norm_eps), config.norm_offset
        fill = jnp.zeros if self.offset else jnp.ones
        self.weight = nnx.Param(fill(width, jnp.float32), role="gain")

    @property
    def gain(self) -> Float[Array, "width"]:
        return 1 + self.weight[...].astype(jnp.float32) if self.offset else self.weight[...]

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        return self.prologue.reference(x, self.gain)


class NoNorm(RMSNorm):
    """Stands in for the norm before a branch that has none."""

    def __init__(self) -> None:
        self.prologue = None  # type: ignore[assignment]

    @property
    def gain(self) -> None:  # type: ignore[override]
        return None

    def __call__(self, x: Array) -> Array:
        return x


@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(1, 2))
def normalized(x: Array, eps: float, axes: int) -> Array:
    """Divide `x` by the root of its mean square over its last `axes`, in float32."""
    wide = x.astype(jnp.float32)
    squares = jnp.square(wide).mean(tuple(range(-axes, 0)), keepdims=True)
    return wide * jax.lax.rsqrt(squares + eps)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow input is saved.
def wide_dot(x: Float[Array, "batch seq width"], rows: Float[Array, "count width"]) -> Array:
    """Multiply by a router's or a gate's few rows, in float32."""
    return jnp.einsum("bsw,ew->bse", x.astype(jnp.float32), rows, precision="highest")


@functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow input is saved.
def geglu(gate_up: Halves) -> Float[Array, "batch seq mlp"]:
    """Multiply the gate's GELU, in its tanh approximation, by the other half."""
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
    return (jax.nn.gelu(gate, approximate=True) * up).astype(gate_up.dtype)


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: both halves are clamped, and 1 is added to the one that is gated."""

    limit: float
    alpha: float

    def __call__(self, gate_up: Halves) -> Float[Array, "batch seq mlp"]:
        gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return (gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)).astype(gate_up.dtype)


def activation_of(config: ModelConfig) -> Callable[[Halves], Array]:
    """Return the function that joins the two halves of a gated MLP."""
    if config.swiglu_limit and config.swiglu_alpha:
        return ClampedSwiGLU(config.swiglu_limit, config.swiglu_alpha)
    return swiglu.reference if config.activation == "silu" else geglu
