"""Tiny Hugging Face model folders, written with no help from the code under test."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

from fp8train.data.tokenizer import ByteTokenizer
from tests.helpers import run_command

SMOL = "HuggingFaceTB/SmolLM2-135M"
CHATML = (
    "{% for m in messages %}{{ '[' + m['role'] + ']\\n' + m['content'] | trim + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '[assistant]\\n' }}{% endif %}"
)
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 272,
    "max_position_embeddings": 64,
    "eos_token_id": 255,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

# Those with rope_theta are as `transformers` 4 writes them; with rope_parameters, as 5 does.
ARCHITECTURES = {
    "llama2": {"model_type": "llama", "num_key_value_heads": None, "rms_norm_eps": 1e-2},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_theta": 100.0,
        "rope_scaling": _LLAMA3,
    },
    "llama_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": _LLAMA3 | {"rope_theta": 50.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5, "head_dim": 6, "rope_theta": 1e6},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 16,
        "sliding_window": 4,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_theta": 500.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3_untied": {
        "model_type": "gemma3_text",
        "head_dim": 6,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention"],  # The window outlasts any text.
        "rope_parameters": {
            "full_attention": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 40.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
        },
    },
    # The tests' texts have 48 tokens, which is past these two's original context.
    "yarn": {
        "model_type": "qwen2",
        "head_dim": 32,
        "max_position_embeddings": 16,
        "rope_theta": 30.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0},
    },
    "yarn_tuned": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10.0,
            "factor": None,
            "original_max_position_embeddings": 20,
            "beta_fast": 2.0,
            "beta_slow": 0.7,
            "truncate": False,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
        },
    },
}


def write_model(folder, architecture="llama3", *, dtype=ml_dtypes.bfloat16, shards=1, **changed):
    """Random weights, large enough that every feature moves the logits; and a byte tokenizer."""
    config = _SIZES | ARCHITECTURES[architecture] | changed
    config["architectures"] = [f"{config['model_type'].split('_')[0].capitalize()}ForCausalLM"]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(ByteTokenizer().definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))

    rng = np.random.default_rng(0)
    tensors = {
        name: (name.endswith("norm.weight") + 0.25 * rng.normal(size=shape)).astype(dtype)
        for name, shape in _shapes(config).items()
    }
    files = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        part = {name: x for name, x in tensors.items() if places[name] == file}
        path = folder / ("model.safetensors" if shards == 1 else file)
        safetensors.numpy.save_file(part, path, metadata={"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def as_json(*arguments):
    outcome = run_command(*arguments, "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def edit_json(path, **changed):
    path.write_text(json.dumps(json.loads(path.read_text()) | changed))


def read_tensors(folder):
    """Each one's type, shape and bytes."""
    files = (safetensors.numpy.load_file(path) for path in folder.glob("*.safetensors"))
    return {name: (x.dtype, x.shape, x.tobytes()) for file in files for name, x in file.items()}


def _shapes(config):
    width, heads, mlp = (
        config[k] for k in ("hidden_size", "num_attention_heads", "intermediate_size")
    )
    dim, family = config.get("head_dim", width // heads), config["model_type"]
    keys = (config["num_key_value_heads"] or heads) * dim
    attention_bias = config.get("attention_bias")
    projections = {
        "self_attn.q_proj": (heads * dim, width, attention_bias or family == "qwen2"),
        "self_attn.k_proj": (keys, width, attention_bias or family == "qwen2"),
        "self_attn.v_proj": (keys, width, attention_bias or family == "qwen2"),
        "self_attn.o_proj": (width, heads * dim, attention_bias),
        "mlp.gate_proj": (mlp, width, config.get("mlp_bias")),
        "mlp.up_proj": (mlp, width, config.get("mlp_bias")),
        "mlp.down_proj": (width, mlp, config.get("mlp_bias")),
    }
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, (outputs, inputs, biased) in projections.items():
        layer |= {f"{name}.weight": (outputs, inputs)} | (
            {f"{name}.bias": (outputs,)} if biased else {}
        )
    if gemma := family == "gemma3_text":
        layer |= {f"{side}_feedforward_layernorm.weight": (width,) for side in ("pre", "post")}
    if gemma or family == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (dim,) for name in "qk"}
    table = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return (
        shapes if config.get("tie_word_embeddings", gemma) else shapes | {"lm_head.weight": table}
    )
