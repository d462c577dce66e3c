"""OLMo 3."""

from typing import ClassVar

from fp8train.models.family import Family, in_layer, register_family
from fp8train.models.two_ropes import TwoRopes


class Olmo3(TwoRopes):
    """Norms after each branch and not before it, and a QK norm over all heads together."""

    architecture, model_type = "Olmo3ForCausalLM", "olmo3"
    options: ClassVar = dict.fromkeys(
        ("post_norms", "post_norms_only", "qk_norm", "qk_norm_whole"), True
    )
    defaults: ClassVar = {
        **dict.fromkeys(("rope_theta", "rope_local_base_freq"), 5e5),
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "layer_types": None,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    }
    names: ClassVar = Family.names | in_layer(
        attention_post_norm="post_attention_layernorm", mlp_post_norm="post_feedforward_layernorm"
    )
    ignored = ()


register_family("olmo3", Olmo3())
