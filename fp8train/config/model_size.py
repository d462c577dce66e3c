"""Counts a transformer's matrices from its config alone, before JAX loads."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any


def matrix_parameters(sizes: Mapping[str, Any], mixers: Sequence[str]) -> int:
    """Count the parameters of the projections and the tables. `sizes` has the `model` keys."""
    model = SimpleNamespace(**sizes)
    each = model.layer_embedding_width or 0
    columns = model.width * (1 if model.tie_embeddings else 2) + model.layers * each
    total = (model.vocab_size or 0) * columns + 3 * model.layers * each * model.width
    for layer, mixer in enumerate(mixers):
        borrows = layer >= model.layers - (model.shared_kv_layers or 0)
        features = (model.experts or 1) * model.mlp_width + (model.shared_width or 0)
        features = model.dense_width if layer in model.dense_layers else features
        features *= 2 if borrows and model.shared_kv_double_mlp else 1
        total += _of_mixer(model, mixer, borrows) + 3 * model.width * features
    return total


def _of_mixer(model: SimpleNamespace, mixer: str, borrows: bool) -> int:
    """Count one mixer's parameters. A plugin's is taken for attention."""
    if mixer == "deltanet":
        values = model.deltanet_value_heads * model.deltanet_value_dim
        return model.width * (2 * model.deltanet_heads * model.deltanet_dim + 3 * values)
    if mixer == "latent":
        queries, values = model.heads * model.head_dim, model.heads * model.value_dim
        of_keys = model.kv_rank * (queries - model.heads * model.rope_dims + values)
        of_queries = (
            model.q_rank * (model.width + queries) if model.q_rank else model.width * queries
        )
        return of_queries + of_keys + model.width * (model.kv_rank + model.rope_dims + values)
    dim, keys = model.head_dim, 2 * model.kv_heads
    if mixer == "global_attention":
        dim, keys = model.global_head_dim, (2 - model.global_keys_as_values) * model.global_kv_heads
    return model.width * dim * ((2 + model.attention_gate) * model.heads + keys * (not borrows))
