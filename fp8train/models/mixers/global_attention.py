"""Attention with no window and with heads of its own size, as in Gemma 4's full layers."""

from fp8train.config.model import ModelConfig
from fp8train.models.mixer import register_mixer
from fp8train.models.mixers.attention import Attention


class GlobalAttention(Attention):
    """It is a mixer of its own because its arrays differ in shape, and so cannot share a stack."""

    @staticmethod
    def sizes(config: ModelConfig) -> tuple[int | None, int | None, str]:
        projected = "k" if config.global_keys_as_values else "kv"
        return config.global_kv_heads, config.global_head_dim, projected


register_mixer("global_attention", GlobalAttention)
