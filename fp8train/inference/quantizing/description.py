"""Describes a quantized export: to a server, in its config.json, and to the user."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fp8train.errors import warn
from fp8train.inference.quantizing.formats import NVFP4
from fp8train.inference.quantizing.quantizer import Choice, Quantizer
from fp8train.inference.quantizing.sites import ExportSite
from fp8train.inference.source import Source
from fp8train.models import quantized
from fp8train.models.carried import Carried
from fp8train.models.hub_tensors import HubTensor


def quantization_config(
    quantizer: Quantizer, choice: Choice, tensors: Sequence[HubTensor], carried: Carried | None
) -> dict[str, Any]:
    """Return the entry that config.json gains, or none if no site is quantized."""
    if not choice.narrow:
        warn("no site is quantized, so this is a plain export in bfloat16.")
        return {}
    if choice.input_scales is None:
        warn(
            "with no data to calibrate on, only the weights are in NVFP4, and a server keeps the "
            "inputs wide. --data PATH quantizes those too, for Blackwell's FP4 tensor cores."
        )
    if quantizer.form is NVFP4 and any(site.of_experts for site in choice.narrow):
        warn(
            "this export is for a server: transformers 5.27 ignores the global scales of experts "
            "in NVFP4, and gives wrong results. For transformers, use --dtype fp8 or bf16."
        )
    gates = (x for x in tensors if x.parts[0].role in ("router", "table"))
    names = {x.module.rpartition(".")[2] for x in gates if x.parts[0].layers or x.parts[0].inputs}
    patterns = [rf".*\.{name}$" for name in sorted(names - {"lm_head"})]
    patterns += [rf"(.*\.)?{re.escape(x)}\." for x in (carried.modules() if carried else ())]
    ignore = [f"re:{pattern}" for pattern in patterns]
    for site in (site for site in quantizer.sites if site not in choice.narrow):
        ignore += _names_of(site, nested=bool(carried and carried.nested))
    inputs = choice.input_scales is not None
    return {"quantization_config": quantized.served(ignore, quantizer.form.name, inputs)}


def _names_of(site: ExportSite, nested: bool) -> Iterator[str]:
    """Yield a site's modules for `ignore`: as patterns, where programs differ in their names."""
    if site.of_experts:
        yield rf"re:.*\.layers\.{site.layer}\.(.*\.)?experts\b"
        return
    for module in (tensor.module for tensor in site.every_tensor):
        yield rf"re:.*{re.escape(module.removeprefix('model'))}$" if nested else module


def described(quantizer: Quantizer, choice: Choice) -> dict[str, Any]:
    """Return the keys that `export --json` has for a quantized `--dtype`."""
    wide = collections.defaultdict[tuple[str, str], list[int]](list)
    for site in (site for site in quantizer.sites if site not in choice.narrow):
        wide[site.name, quantizer.reasons.get(site, "shift")].append(site.layer)
    advisable = quantizer.form is NVFP4 and quantizer.eligible and not quantizer.as_trained
    return choice.report | {
        "dtype": quantizer.form.name if choice.narrow else "bfloat16",
        "quantized_inputs": bool(choice.narrow and choice.input_scales),
        "sites": len(quantizer.sites),
        "wide_sites": [
            {"site": name, "layers": layers, "reason": reason}
            for (name, reason), layers in sorted(wide.items())
        ],
        "advice": _advice(quantizer.source) if advisable else None,
    }


def _advice(source: Source) -> str:
    if not source.run:
        start = f"model.pretrained={source.needs[0]}"
    elif source.base:  # A teacher's adapters must be merged.
        start = "model.pretrained=ITS_EXPORT_IN_BF16"
    else:
        start = f"init_from={source.run}@{source.step}"
    return (
        "To win back what rounding costs, distill the model from its own wide weights, and export "
        "that run: fp8train train experiment=finetune objective=distill precision=nvfp4_forward "
        f"{start} data.path=TEXT"
    )
