"""One layer of the transformer: a mixer and an MLP."""

from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from fp8train.config.registry import MIXERS
from fp8train.models.experts import Mixture
from fp8train.models.layers import RMSNorm, geglu
from fp8train.models.mixer import LayerBuilder, Mixer
from fp8train.models.packed import Places
from fp8train.models.routing import Load
from fp8train.models.stored import Stored
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.fused import gated_matmuls
from fp8train.precision.prologue import SwiGLU


class FeedForward(nnx.Module):
    """The gated MLP."""

    def __init__(self, layer: LayerBuilder) -> None:
        width, bias = layer.config.mlp_width, layer.config.mlp_bias
        assert width
        self.swiglu = layer.config.activation == "silu"  # which alone has kernels
        halves = Stored((("gate", 1), ("up", 1)), axis=-2, inputs=1)
        self.gate_up = layer.from_stream((2, width), (None, "mlp"), bias, halves)
        self.down = layer.to_stream(width, bias=bias)

    def __call__(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Stream, Stream]:
        """Return the MLP's result; and `x`, for the residual connection."""
        layers, gain = (self.gate_up, self.down), norm.gain
        if self.swiglu and all(layer.fusible for layer in layers):
            matmuls = (layer.matmul() for layer in layers)
            held = (layer.held(places.real) for layer in layers)
            return gated_matmuls(*matmuls, norm.prologue, (x, gain), *held)
        with jax.named_scope("gate_up"):
            gate_up, x = self.gate_up.project(x, norm.prologue, gain, places.real)
        with jax.named_scope("down"):
            inputs, prologue = (gate_up, SwiGLU()) if self.swiglu else (geglu(gate_up), None)
            return self.down.project(inputs, prologue, None, places.real)[0], x


class Block(nnx.Module):
    """A mixer and an MLP, each behind a norm and around a residual connection.

    The mixer and its norms are attributes under the mixer's own name, such as `attention_norm`.
    Named scopes repeat the attributes' names, since `verify` finds a layer's matmuls by its path.
    """

    def __init__(self, mixer: str, layer: LayerBuilder) -> None:
        config, self._kind, self._fenced = layer.config, mixer, layer.backend.kernels.on_gpu
        setattr(self, mixer, MIXERS.find(mixer, "model.mixers")(layer))
        for branch in (mixer, "mlp"):
            after = RMSNorm(config.width, config) if config.post_norms else None
            setattr(self, f"{branch}_norm", RMSNorm(config.width, config))
            setattr(self, f"{branch}_post_norm", nnx.data(after))
        self.mlp_norm: RMSNorm
        self.mlp: FeedForward | Mixture
        if config.experts:
            shared = replace(layer, config=replace(config, mlp_width=config.shared_width))
            self.mlp = Mixture(layer, FeedForward(shared) if config.shared_width else None)
        else:
            self.mlp = FeedForward(layer)

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self._kind)

    def __call__(self, x: Stream, places: Places) -> tuple[Stream, Load | None]:
        """Run the layer on `x`, whose padding is zeros. Also returns the load on any experts."""
        with jax.named_scope(self._kind):
            projected, x = self.begin(x, places)
            mixed = self.mixer.mix(projected, places)
            mixed = places.blank(mixed) if self.mixer.recurrent else mixed
        early = min(jax.tree.leaves(projected), key=lambda x: x.size) if self._fenced else None
        return self.finish(x, mixed, places, early)

    def begin(self, x: Stream, places: Places) -> tuple[Any, Stream]:
        """Run the layer up to where tokens meet. A decoder puts its cache before `finish`."""
        return self.mixer.project(x, getattr(self, f"{self._kind}_norm"), places)

    def finish(
        self, x: Stream, mixed: Array, places: Places, early: Array | None = None
    ) -> tuple[Stream, Load | None]:
        """Run the rest of the layer. Experts' weights are gathered once `early` has been made."""
        with jax.named_scope(self._kind):
            x = self._add(x, self.mixer.output(mixed, places), self._kind)
        with jax.named_scope("mlp"):
            if isinstance(self.mlp, Mixture):
                y, x, load = self.mlp(x, self.mlp_norm, places, after=early)
            else:
                (y, x), load = self.mlp(x, self.mlp_norm, places), None
            return self._add(x, y, "mlp"), load

    def _add(self, x: Stream, y: Stream, branch: str) -> Stream:
        """Add a branch's result to the residual stream, in the pass that sums the next norm.

        Without the barrier, XLA has the GEMM add in place, to a copy that it makes of `x`.
        """
        if (norm := getattr(self, f"{branch}_post_norm")) is not None:
            return x + norm(y)
        return x + (jax.lax.optimization_barrier(y) if self._fenced else y)
