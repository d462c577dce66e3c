"""A family: the first Gemma, which our layer options can already express.

fp8train train 'plugins=[examples.plugins.gemma1]' model.family=gemma1
"""

from typing import ClassVar

import fp8train


class Gemma1(fp8train.Family):
    """Llama's tensors, with a GELU gate, gains of 1 + the weight, and a scaled embedding."""

    architecture, model_type = "GemmaForCausalLM", "gemma"
    options: ClassVar = {"activation": "gelu_tanh", "norm_offset": True, "scale_embedding": True}
    defaults: ClassVar = {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    implemented: ClassVar = {
        **fp8train.Family.implemented,
        "hidden_act": ("gelu_pytorch_tanh",),
        "attention_bias": (False,),
        "use_bidirectional_attention": (False,),
    }


fp8train.register_family("gemma1", Gemma1())
