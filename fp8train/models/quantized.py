"""Quantized weights in Hugging Face's files: the formats that we read, and the one that we write.

In all but MXFP4, a projection's `.weight` is in FP8, outputs by inputs, and its scales multiply
it. This module needs no JAX.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fp8train.config.parse import Count, convert
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles

TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
SCALES = ("_scale", "_scale_inv")  # after a weight's name. Despite its name, the second multiplies.
UNUSED = (
    *(f"{x}_scale" for x in ("input", "activation", "output", "q", "k", "v", "kv", "prob")),
    "_zero_point",  # of a format that is symmetric
)
_FORMATS = ("float-quantized", "naive-quantized")
_OF_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8")

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
BlockShape = tuple[int, ...]


def served(wide: Sequence[str] = ()) -> dict[str, Any]:
    """Return an export's `quantization_config`: a scale for each row, and for each input token.

    `wide` has a regular expression for each kind of module that is not in FP8, beside the head.
    """
    group = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | _BY_TOKEN,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *(f"re:{pattern}" for pattern in wide)],
    }


def declared(files: ModelFiles, *, in_fp8: bool = False) -> Any:
    """Return a model's `quantization_config`, from any of the places where vLLM looks for it.

    The file of its own is looked for only if the weights are known to be `in_fp8`.
    """
    values = files.json("config.json")
    if found := values.get("quantization_config") or values.get("compression_config"):
        return found
    return (in_fp8 and files.json("hf_quant_config.json", optional=True)) or None


def _method(config: Mapping[str, Any]) -> str:
    producer = config.get("producer")
    named = config.get("quant_method") or (isinstance(producer, dict) and producer.get("name"))
    return str(named or None).lower().replace("compressed_tensors", "compressed-tensors")


def block_sizes(config: Any) -> set[BlockShape]:
    """Return the sizes of the blocks that have a scale each. Refuses any other format."""
    if config is None:
        return set()
    config = convert(dict[str, Any], config, "quantization_config")
    if (method := _method(config)) in ("fp8", "fbgemm_fp8"):
        blocks = [config.get("weight_block_size")]
    elif method == "mxfp4":
        blocks = []
    elif method == "compressed-tensors":
        blocks = list(map(_block_of, _weights_of(config)))
    elif method == "modelopt":
        inner = convert(dict[str, Any], config.get("quantization") or config, "quantization")
        if (algorithm := str(inner.get("quant_algo")).upper()) not in _OF_MODELOPT:
            raise _unread(f"quant_algo={algorithm}")
        blocks = [[128, 128]] * (algorithm == "FP8_PB_WO")
    elif method == "quark":
        overall = convert(dict[str, Any], config.get("global_quant_config"), "global_quant_config")
        weights = convert(dict[str, Any], overall.get("weight"), "global_quant_config.weight")
        if not str(weights.get("dtype")).startswith("fp8"):
            raise _unread(f"dtype={weights.get('dtype')}")
        blocks = [weights.get("block_size")]
    else:
        raise _unread(f"quant_method={method}")
    return {convert(tuple[Count, ...], x, "a block's size") for x in blocks if x}


def rounds_inputs(config: Any, projections: Callable[[], Iterable[str]]) -> bool:
    """Return whether a config has the inputs of all these modules in FP8, with a scale a token."""
    if not config or _method(config) != "compressed-tensors":
        return False
    wanted = _FP8 | _BY_TOKEN
    inputs = [x.get("input_activations") for x in (config.get("config_groups") or {}).values()]
    spared = convert(tuple[str, ...], config.get("ignore"), "quantization_config.ignore")
    # A name is taken from its layer on, since a text model may be nested.
    names = (
        x[3:] if x[:3] == "re:" else f".*{re.escape(x.rpartition('model.')[2])}$" for x in spared
    )
    try:
        patterns = list(map(re.compile, names))
    except re.error as error:
        raise UsageError(f"quantization_config.ignore has a broken pattern: {error}.") from error
    everywhere = bool(inputs) and not any(x.match(name) for name in projections() for x in patterns)
    return everywhere and all(isinstance(x, dict) and wanted.items() <= x.items() for x in inputs)


def dequantize(values: np.ndarray, scales: np.ndarray, block: BlockShape) -> np.ndarray:
    """Return the weight in float32. The last blocks of each axis may be smaller than the others."""
    scales = scales.astype(np.float32).reshape(-(-len(values) // block[0]), -1)
    rows, columns = (np.arange(n) // size for n, size in zip(values.shape, block, strict=True))
    return values.astype(np.float32) * scales[rows][:, columns if scales.shape[1] > 1 else [0]]


def from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return gpt-oss's weights, experts x inputs x outputs, in bfloat16, which holds them exactly.

    `blocks` is experts x outputs x blocks x 16 bytes, and a byte's low half comes first.
    """
    values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([np.tile(values, 16), values.repeat(16)], axis=-1)  # of each byte
    found = np.empty((*scales.shape[:2], 32 * scales.shape[2]), ml_dtypes.bfloat16)
    for expert, (own, steps) in enumerate(
        zip(blocks, scales.view(ml_dtypes.float8_e8m0fnu), strict=True)
    ):
        found[expert] = (pairs[own] * steps.astype(np.float32)[..., None, None]).reshape(
            len(own), -1
        )
    return found.swapaxes(1, 2)


def block_for(
    weight: tuple[int, ...], scales: tuple[int, ...], blocks: set[BlockShape]
) -> BlockShape | None:
    """Return the shape that each scale covers: all, a row or a block. None if none fits."""
    if scales in ((), (1,), (1, 1)):
        return weight
    for block in (block for block in sorted(blocks) if len(block) == 2):
        rows, columns = (-(-n // size) for n, size in zip(weight, block, strict=True))
        if scales in ((rows, columns), (rows, 1, columns, 1)):
            return block
    return (1, weight[1]) if scales in ((weight[0],), (weight[0], 1)) else None


def _weights_of(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return how each group of a `compressed-tensors` model holds its weights."""
    for key in ("sparsity_config", "transform_config"):
        own = convert(dict[str, Any], config.get(key) or {}, key)
        if own and own.get("format") != "dense":
            raise _unread(key)
    groups = convert(dict[str, dict[str, Any]], config.get("config_groups") or {}, "config_groups")
    for group in groups.values():
        if (form := group.get("format") or config.get("format")) not in _FORMATS:
            raise _unread(f"format={form}")
    return [convert(dict[str, Any], x.get("weights") or {}, "weights") for x in groups.values()]


def _block_of(weights: Mapping[str, Any]) -> Any:
    for key, wanted in _FP8.items():
        if weights.get(key, wanted) != wanted:
            raise _unread(f"{key}={weights[key]}")
    if (strategy := weights.get("strategy")) not in ("tensor", "channel", "block"):
        raise _unread(f"strategy={strategy}")
    return weights.get("block_structure")


def _unread(what: str) -> UsageError:
    return UsageError(
        f"a quantization_config with {what} is not implemented. Use the model's wide weights, or "
        "FP8 ones with a scale for each tensor, row or block."
    )
