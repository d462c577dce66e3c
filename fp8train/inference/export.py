"""Writes a source as a Hugging Face model folder or a PEFT adapter, whole or not at all."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.data.tokenizer_files import TEMPLATE
from fp8train.errors import UsageError, warn
from fp8train.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SINGLE
from fp8train.inference import extended_base
from fp8train.inference.export_folder import checked_target, listing, replacing
from fp8train.inference.export_shards import Shard, in_type, shards_of, write_json, write_weights
from fp8train.inference.peft import PeftExport
from fp8train.inference.quantizing.description import described, quantization_config
from fp8train.inference.quantizing.formats import SERVING_FORMATS
from fp8train.inference.quantizing.quantizer import Choice, Quantizer
from fp8train.inference.runner import Runner
from fp8train.inference.source import Source
from fp8train.models.carried import Carried, Naming
from fp8train.models.experts import ROUTER_BIAS
from fp8train.models.hub_config import family_of, to_config_json
from fp8train.models.hub_tensors import HubTensor, tensors
from fp8train.models.stored import Read
from fp8train.parallel.layout import Layout
from fp8train.runs.needs import naming_plugins

SHARD_BYTES = 2 * 2**30  # The host holds one shard at a time.

Settings = dict[str, Any]
Chooser = Callable[[Quantizer], Choice]


def export(
    source: Source,
    out: str,
    dtype: str | None,
    *,
    adapter: bool = False,
    choose: Chooser = Quantizer.unmeasured,
) -> Settings:
    """Write `source` to the folder `out`, and describe it. With no `dtype`, tensors keep theirs.

    The `dtype` "fp8" or "nvfp4" is that of the sites that `choose` picks. The other tensors are
    then bfloat16. Any adapters are merged into their wide base, unless only the `adapter` is asked
    for.
    """
    if adapter and not source.base:
        raise UsageError("--adapter needs a run that was trained with lora.rank. Drop it.")
    with naming_plugins(source.run):
        # A server takes the context as it stands, even where YaRN stretches it.
        model = replace(source.model, context=source.model.longest or None)
        config = to_config_json(model) | source.text.token_ids()
    name, family = family_of(config)
    model = replace(model, family=name)
    if fault := family.serving_fault(model):
        if dtype in SERVING_FORMATS:
            raise UsageError(
                f"--dtype {dtype} is for serving, and {fault}. No other architecture fits this "
                f"model. Drop --dtype {dtype}, to export it for transformers."
            )
        warn(f"this export is for transformers, and not for a server: {fault}.")
    target = checked_target(out, source)
    layout = Runner(source, "fp32").layout  # It needs neither the run's recipe nor its scales.
    if fault := family.tokenizer_fault(source.text.tokenizer.definition):
        warn(
            f"{fault}, so AutoTokenizer may give other ids than training saw. Load this tokenizer "
            "with PreTrainedTokenizerFast.from_pretrained."
        )
    if adapter:
        written = _export_adapter(target, source, model, layout, dtype)
    else:
        carried = source.carried()
        carried = carried if carried and carried.model_type == config["model_type"] else None
        whole = _WholeModel(source, model, config, carried)
        if dtype in SERVING_FORMATS:
            written = whole.export_quantized(target, layout, dtype, choose)
        else:
            written = whole.export_wide(target, layout, dtype)
        config = carried.around(config) if carried else config
    found = {"out": str(target), "architecture": config["architectures"][0], **written}
    return found | {"files": sorted(listing(target))}


def _export_adapter(
    target: Path, source: Source, model: ModelConfig, layout: Layout, dtype: str | None
) -> Settings:
    assert source.base
    read, _ = source.load(layout, False)
    if source.base_is_named:  # A merge reads all of it anyway.
        source.base.verify(layout)
    outgrown = extended_base.outgrown_base(source.base, model)
    with replacing(target) as folder:
        adapters = PeftExport(source, model)
        settings = adapters.config()
        if outgrown:
            extended_base.write_base(folder / extended_base.FOLDER, outgrown, model)
            place = str(target / extended_base.FOLDER)
            settings |= {"base_model_name_or_path": place, "revision": None}
            warn(f"the adapter's base is {place}: {outgrown.name}, with the run's RoPE.")
        write_json(folder / ADAPTER_CONFIG, settings)
        own = {name: in_type(name, x, dtype) for name, x in adapters.tensors(read)}
        written = write_weights(folder, [own], ADAPTER_WEIGHTS)
        source.text.write(folder, ends_with_answer=source.chatted)
    return written


class _WholeModel:
    """Exports a model with any adapters merged, and with what it carries."""

    def __init__(
        self, source: Source, model: ModelConfig, config: Settings, carried: Carried | None
    ) -> None:
        self._source, self._model, self._config, self._carried = source, model, config, carried
        self._naming = carried.naming if carried else Naming()

    def export_wide(self, target: Path, layout: Layout, dtype: str | None) -> Settings:
        """Write every tensor in `dtype`, or else as it is stored."""
        source, wanted = self._source, list(tensors(self._model, stacked=self._naming.stacked))
        read = source.tuning.merged(source.model, source.load(layout, False)[0])
        declared = dtype or read(wanted[0].parts[0].name, None).dtype.name
        with replacing(target) as folder:
            return self._write(folder, self._wide(wanted, read, dtype), declared, {})

    def export_quantized(
        self, target: Path, layout: Layout, dtype: str, choose: Chooser
    ) -> Settings:
        """Write the sites that `choose` picks in `dtype`, and all else in bfloat16."""
        wanted = list(tensors(self._model))
        quantizer = Quantizer(self._source, wanted, SERVING_FORMATS[dtype], layout)
        read = quantizer.reader()

        def converted(choice: Choice) -> Iterator[Shard]:
            yield from self._wide((x for x in wanted if not x.is_projection), read, "bfloat16")
            for site in quantizer.sites:
                if site not in choice.narrow:
                    yield from self._wide(site.every_tensor, read, "bfloat16")
                    continue
                for module, own in quantizer.tensors(site, choice.input_scales):
                    yield {self._naming(module + end): x for end, x in own.items()}

        with replacing(target) as folder:  # first, to refuse a place that cannot be written
            choice = choose(quantizer)
            settings = quantization_config(quantizer, choice, wanted, self._carried)
            written = self._write(folder, converted(choice), "bfloat16", settings)
        return written | described(quantizer, choice)

    def _wide(self, wanted: Iterable[HubTensor], read: Read, dtype: str | None) -> Iterator[Shard]:
        whole = functools.lru_cache(3)(lambda *which: np.asarray(read(*which)))  # for its experts
        for tensor in wanted:
            array = tensor.theirs([whole(part.name, tensor.layer) for part in tensor.parts])
            # A router's bias is large beside its differences, so it is never narrowed.
            exact = tensor.parts[0].name == ROUTER_BIAS and array.dtype == np.float32
            yield {self._naming(tensor.name): in_type(tensor.name, array, None if exact else dtype)}

    def _write(self, folder: Path, own: Iterable[Shard], wide: str, more: Settings) -> Settings:
        """Write the text model's `own` tensors and all other files. `more` goes in config.json."""
        carried = self._carried

        def groups() -> Iterator[Shard]:
            yield from own
            yield from ({n: x} for n, x in (carried.tensors(jnp.dtype(wide)) if carried else ()))

        written = write_weights(folder, shards_of(groups(), SHARD_BYTES), SINGLE)
        config = self._config | dict.fromkeys(("dtype", "torch_dtype"), wide) | more
        write_json(folder / "config.json", carried.around(config) if carried else config)
        self._source.text.write(folder)
        if carried:
            carried.copy_processor(folder, template=not (folder / TEMPLATE).exists())
        return written | {"dtype": wide}
