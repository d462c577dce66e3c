"""Quantized weights in Hugging Face's files: the formats that we read, and those that we write.

In FP8, a projection's `.weight` is outputs by inputs, and its scales multiply it. In NVFP4 and
MXFP4 a byte holds two values. This module needs no JAX.
"""

from collections.abc import Mapping, Sequence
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
# The tensors of a module in NVFP4, after its name. Both global scales divide.
PACKED, BLOCK_SCALES = ".weight_packed", ".weight_scale"
WEIGHT_GLOBAL, INPUT_GLOBAL = ".weight_global_scale", ".input_global_scale"
NVFP4_BLOCK = 16

_FORMATS = {"fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized"}
_OF_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8")

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4_BLOCK}
_WEIGHTS = {"fp8": _FP8 | {"strategy": "channel"}, "nvfp4": _FP4}
_INPUTS = {
    "fp8": _FP8 | {"strategy": "token", "dynamic": True},
    "nvfp4": _FP4 | {"dynamic": "local"},  # Only the blocks' scales come from the input itself.
}
BlockShape = tuple[int, ...]


def served(ignore: Sequence[str] = (), dtype: str = "fp8", inputs: bool = True) -> dict[str, Any]:
    """Return the `quantization_config` of an export in "fp8" or "nvfp4".

    `ignore` names the modules that stay wide, beside the head. Without `inputs`, a server rounds
    only the weights.
    """
    # Unless it is told, `transformers` does not round the scales of an input's blocks.
    scales = {"scale_dtype": "torch.float8_e4m3fn"} if dtype == "nvfp4" else {}
    group = {
        "targets": ["Linear"],
        "weights": _WEIGHTS[dtype] | {"dynamic": False} | scales,
        "input_activations": _INPUTS[dtype] | scales if inputs else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMATS[dtype],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignore],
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
        blocks = [_block_of(*group) for group in _groups_of(config)]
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


def rounds_inputs(config: Any) -> tuple[str, ...]:
    """Return the formats whose modules round their inputs as an export's do: "fp8", "nvfp4"."""
    if not config or _method(config) != "compressed-tensors":
        return ()
    found: dict[str, bool] = {}
    for dtype, group in _groups_of(config):
        inputs = convert(dict[str, Any], group.get("input_activations") or {}, "input_activations")
        found[dtype] = found.get(dtype, True) and _INPUTS[dtype].items() <= inputs.items()
    return tuple(dtype for dtype, rounds in found.items() if rounds)


def dequantize(values: np.ndarray, scales: np.ndarray, block: BlockShape) -> np.ndarray:
    """Return the weight in float32. The last blocks of each axis may be smaller than the others."""
    scales = scales.astype(np.float32).reshape(-(-len(values) // block[0]), -1)
    rows, columns = (np.arange(n) // size for n, size in zip(values.shape, block, strict=True))
    return values.astype(np.float32) * scales[rows][:, columns if scales.shape[1] > 1 else [0]]


def from_nvfp4(packed: np.ndarray, scales: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """Return a weight in float32, from its bytes, its blocks' scales and its global scale."""
    steps = scales.astype(np.float32) / overall.astype(np.float32).reshape(())
    blocks = _unpacked(packed).reshape(*steps.shape, NVFP4_BLOCK)
    return (blocks * steps[..., None]).reshape(len(packed), -1)


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Pack E2M1 values that are held in E4M3, two to a byte. The even one takes the low half.

    >>> to_bytes(np.array([0.5, -6], ml_dtypes.float8_e4m3fn)).tobytes().hex()
    'f1'
    """
    every = np.arange(256, dtype=np.uint8).view(TYPES["F8_E4M3"]).astype(np.float32)
    codes = np.nan_to_num(every).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)[values.view("u1")]
    return codes[..., ::2] | codes[..., 1::2] << 4


def _unpacked(packed: np.ndarray) -> np.ndarray:
    """Return the two E2M1 values of each byte in float32, along a new last axis."""
    values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return np.stack([np.tile(values, 16), values.repeat(16)], axis=-1)[packed]


def from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return gpt-oss's weights, experts x inputs x outputs, in bfloat16, which holds them exactly.

    `blocks` is experts x outputs x blocks x 16 bytes, and a byte's low half comes first.
    """
    found = np.empty((*scales.shape[:2], 32 * scales.shape[2]), ml_dtypes.bfloat16)
    for expert, (own, steps) in enumerate(
        zip(blocks, scales.view(ml_dtypes.float8_e8m0fnu), strict=True)
    ):
        found[expert] = (_unpacked(own) * steps.astype(np.float32)[..., None, None]).reshape(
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


def _groups_of(config: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Return each group of a `compressed-tensors` model, after its format: "fp8" or "nvfp4"."""
    for key in ("sparsity_config", "transform_config"):
        own = convert(dict[str, Any], config.get(key) or {}, key)
        if own and own.get("format") != "dense":
            raise _unread(key)
    groups = convert(dict[str, dict[str, Any]], config.get("config_groups") or {}, "config_groups")
    known = {form: dtype for dtype, form in _FORMATS.items()} | {"naive-quantized": "fp8"}
    found: list[tuple[str, Mapping[str, Any]]] = []
    for group in groups.values():
        if (form := str(group.get("format") or config.get("format"))) not in known:
            raise _unread(f"format={form}")
        found.append((known[form], group))
    return found


def _block_of(dtype: str, group: Mapping[str, Any]) -> Any:
    """Return the block of a group in FP8, if it has one. Refuses weights that we cannot read."""
    weights = convert(dict[str, Any], group.get("weights") or {}, "weights")
    for key, wanted in (_FP8 if dtype == "fp8" else _FP4).items():
        if weights.get(key, wanted) != wanted:
            raise _unread(f"format={_FORMATS[dtype]} and {key}={weights[key]}")
    strategy = weights.get("strategy")
    if dtype == "fp8" and strategy not in ("tensor", "channel", "block"):
        raise _unread(f"strategy={strategy}")
    return weights.get("block_structure")


def _unread(what: str) -> UsageError:
    return UsageError(
        f"a quantization_config with {what} is not implemented. Use the model's wide weights, FP8 "
        "ones with a scale for each tensor, row or block, or NVFP4 ones in compressed-tensors."
    )
