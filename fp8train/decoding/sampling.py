"""Chooses tokens from logits, greedily or by sampling."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key


@dataclass(frozen=True)
class Sampling:
    """The settings by which a token is chosen from logits.

    The temperature applies first, then `top_k`, then `top_p`, as in `transformers`.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    def choose(
        self, logits: Float[Array, "slots vocab"], keys: Key[Array, "slots"]
    ) -> Int[Array, "slots"]:
        if self.temperature == 0:
            return logits.argmax(axis=-1)
        return jax.vmap(jax.random.categorical)(keys, self.shaped(logits))

    def shaped(self, logits: Float[Array, "slots vocab"]) -> Float[Array, "slots vocab"]:
        """Apply the temperature, `top_k` and `top_p` to logits. Ties at a cut-off all stay.

        >>> logits = jnp.log(jnp.array([[0.1, 0.5, 0.15, 0.25]]))
        >>> jnp.isfinite(Sampling(1.0, top_p=0.7).shaped(logits)).tolist()
        [[False, True, False, True]]
        """
        # The best is at 0, so that no temperature, however small, can overflow it.
        logits = (logits - logits.max(axis=-1, keepdims=True)) / max(self.temperature, 1e-30)
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = jnp.where(logits >= lax.top_k(logits, self.top_k)[0][:, -1:], logits, -jnp.inf)
        if self.top_p < 1:
            logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        return logits


def _nucleus(probabilities: Float[Array, "slots vocab"], mass: float) -> Array:
    """Return a mask of the likeliest tokens that together hold `mass`.

    Positive floats are in the order of their bits, so the cut-off is found bit by bit. That is
    exact, and much cheaper than sorting the vocabulary.
    """
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(turn: Array, cutoff: Array) -> Array:
        higher = cutoff | 1 << (29 - turn)
        held = jnp.sum(probabilities, axis=-1, where=bits >= higher, keepdims=True)
        return jnp.where(held >= max(mass, 1e-30), higher, cutoff)

    return bits >= lax.fori_loop(0, 30, refine, jnp.zeros((len(bits), 1), jnp.int32))
