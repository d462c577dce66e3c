"""Writes a source as a Hugging Face model folder or a PEFT adapter, whole or not at all."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fp8train.config.model import ModelConfig
from fp8train.data.tokenizer_files import TEMPLATE
from fp8train.errors import Failure, UsageError, first_line, warn
from fp8train.files import lies_in, make_folder, read_object, write_atomically
from fp8train.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, SINGLE, local_path
from fp8train.inference import extended_base
from fp8train.inference.peft import PeftExport
from fp8train.inference.runner import Runner
from fp8train.inference.served import quantize_rows
from fp8train.inference.source import Source
from fp8train.models import quantized
from fp8train.models.carried import Carried, Naming
from fp8train.models.experts import ROUTER_BIAS
from fp8train.models.hub_config import family_of, to_config_json
from fp8train.models.hub_tensors import HubTensor, tensors
from fp8train.models.stored import Read
from fp8train.runs.folder import read_config
from fp8train.runs.needs import naming_plugins

SHARD_BYTES = 2 * 2**30  # The host holds one shard at a time.
RECEIPT = ".fp8train-export.json"  # what an export wrote, so that a later one may replace it

Shard = dict[str, np.ndarray]
Settings = dict[str, Any]


def export(source: Source, out: str, dtype: str | None, *, adapter: bool = False) -> dict[str, Any]:
    """Write `source` to the folder `out`, and describe it. With no `dtype`, tensors keep theirs.

    The `dtype` "fp8" is that of the layers' projections. The other tensors are then bfloat16.
    Any adapters are merged into their wide base, unless only the `adapter` is asked for.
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
        if dtype == "fp8":
            raise UsageError(
                f"--dtype fp8 is for serving, and {fault}. No other architecture fits this model. "
                "Drop --dtype fp8, to export it for transformers."
            )
        warn(f"this export is for transformers, and not for a server: {fault}.")
    target = local_path(out).resolve()
    _check_replaceable(target)
    _check_not_needed(target, source)
    runner = Runner(source, "fp32")  # It needs neither the run's recipe nor its scales.
    read, _ = runner.load()
    if adapter and source.base and source.base_is_named:  # A merge reads all of it anyway.
        source.base.verify(runner.layout)
    outgrown = extended_base.outgrown_base(source.base, model) if adapter and source.base else None
    if fault := family.tokenizer_fault(source.text.tokenizer.definition):
        warn(
            f"{fault}, so AutoTokenizer may give other ids than training saw. Load this tokenizer "
            "with PreTrainedTokenizerFast.from_pretrained."
        )
    make_folder(target.parent, "--out")
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
    try:
        folder = scratch / "new"
        folder.mkdir()
        if adapter:
            adapters = PeftExport(source, model)
            settings = adapters.config()
            if outgrown:
                extended_base.write_base(folder / extended_base.FOLDER, outgrown, model)
                place = str(target / extended_base.FOLDER)
                settings |= {"base_model_name_or_path": place, "revision": None}
                warn(f"the adapter's base is {place}: {outgrown.name}, with the run's RoPE.")
            _write_json(folder / ADAPTER_CONFIG, settings)
            own = {name: _in_type(name, x, dtype) for name, x in adapters.tensors(read)}
            written = _write_weights(folder, [own], ADAPTER_WEIGHTS)
            source.text.write(folder, ends_with_answer=source.chatted)
        else:
            read = source.tuning.merged(source.model, read)
            config, written = _write_model(folder, source, model, config, read, dtype)
        files = _listing(folder)
        write_atomically(folder / RECEIPT, json.dumps(files))
        _check_replaceable(target)
        _replace(target, folder, scratch / "old")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    written["files"] = sorted(files)
    return {"out": str(target), "architecture": config["architectures"][0], **written}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(values, indent=2) + "\n")


def _write_model(
    folder: Path,
    source: Source,
    model: ModelConfig,
    config: Settings,
    read: Read,
    dtype: str | None,
) -> tuple[Settings, Settings]:
    """Write a whole model, with what it carries. Returns its config.json, and its description."""
    carried = source.carried()
    carried = carried if carried and carried.model_type == config["model_type"] else None
    naming = carried.naming if carried else Naming()
    wanted = list(tensors(model, stacked=naming.stacked and dtype != "fp8"))
    whole = functools.lru_cache(3)(lambda *which: np.asarray(read(*which)))  # for all its experts
    wide = (
        "bfloat16" if dtype == "fp8" else dtype or whole(wanted[0].parts[0].name, None).dtype.name
    )

    def converted() -> Iterator[Shard]:
        for tensor in wanted:
            array = tensor.theirs([whole(part.name, tensor.layer) for part in tensor.parts])
            if dtype == "fp8" and tensor.is_projection and not tensor.experts:
                yield _in_fp8(naming(tensor.name), array)
            else:  # A router's bias is large beside its differences, so it is never narrowed.
                exact = tensor.parts[0].name == ROUTER_BIAS and array.dtype == np.float32
                yield {
                    naming(tensor.name): array
                    if exact
                    else _in_type(tensor.name, array, dtype and wide)
                }
        yield from ({name: x} for name, x in (carried.tensors(jnp.dtype(wide)) if carried else ()))

    written = _write_weights(folder, _shards(converted(), SHARD_BYTES), SINGLE)
    config, written["dtype"] = config | dict.fromkeys(("dtype", "torch_dtype"), wide), dtype or wide
    if dtype == "fp8":
        config["quantization_config"] = quantized.served(_left_wide(wanted, carried))
    config = carried.around(config) if carried else config
    _write_json(folder / "config.json", config)
    source.text.write(folder)
    if carried:
        carried.copy_processor(folder, template=not (folder / TEMPLATE).exists())
    return config, written


def _left_wide(wanted: list[HubTensor], carried: Carried | None) -> list[str]:
    """Return a pattern for each kind of module that an FP8 export has in a wide type."""
    gates = (x for x in wanted if x.parts[0].role in ("router", "table"))
    names = {x.module.rpartition(".")[2] for x in gates if x.parts[0].layers or x.parts[0].inputs}
    patterns = [rf".*\.{name}$" for name in sorted(names - {"lm_head"})]
    if any(x.experts for x in wanted):
        warn("the experts stay in bfloat16: this family stores them together, with no scales.")
        patterns.append(r".*\.experts\b")
    return patterns + [rf"(.*\.)?{re.escape(x)}\." for x in (carried.modules() if carried else ())]


def _shards(groups: Iterable[Shard], most: float) -> Iterator[Shard]:
    """Gather groups of tensors into shards of at most so many bytes, or of one group."""
    shard: Shard = {}
    size = 0
    for arrays in groups:
        if shard and size + sum(x.nbytes for x in arrays.values()) > most:
            yield shard
            shard.clear()
            size = 0
        shard |= arrays
        size += sum(x.nbytes for x in arrays.values())
    yield shard


def _in_fp8(name: str, array: np.ndarray) -> Shard:
    if not np.isfinite(array).all():
        raise UsageError(f"{name} is not finite, so it has no scale. Use another step.")
    values, scales = map(np.asarray, quantize_rows(array))
    return {name: values, name + quantized.SCALES[0]: scales}


def _in_type(name: str, array: np.ndarray, dtype: str | None) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = array.astype(
            jnp.dtype("bfloat16" if dtype == "fp8" else dtype or array.dtype), copy=False
        )
    if dtype == "float16" and not np.isfinite(array).all():
        raise UsageError(f"{name} does not fit float16. Use --dtype bfloat16.")
    return np.ascontiguousarray(array)


def _write_weights(folder: Path, shards: Iterable[Shard], single: str) -> dict[str, Any]:
    """Write the shards and their index. A shard's name holds their count, so it comes last."""
    contents: list[list[str]] = []
    dtype, parameters, size = None, 0, 0
    for shard in shards:
        path = folder / str(len(contents))
        try:
            safetensors.numpy.save_file(shard, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise Failure(f"could not write the weights: {first_line(error)}.") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private.
        with path.open("rb") as file:
            os.fsync(file.fileno())
        contents.append(list(shard))
        dtype = dtype or next(iter(shard.values())).dtype.name
        parameters += sum(x.size for n, x in shard.items() if not n.endswith(".weight_scale"))
        size += sum(x.nbytes for x in shard.values())
    count = len(contents)
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        name = single if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        places |= dict.fromkeys(names, name)
    if count > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
    return {"dtype": dtype, "parameters": parameters, "bytes": size}


def _listing(folder: Path) -> dict[str, list[int]]:
    paths = (*folder.iterdir(), *folder.glob(f"{extended_base.FOLDER}/*"))
    stats = {str(x.relative_to(folder)): x.lstat() for x in paths if x.name != RECEIPT}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _check_not_needed(target: Path, source: Source) -> None:
    """Refuse a target that holds what the source is made from, even if only a link leads there."""
    needs = list(source.needs)
    if source.run:  # To resume, it reads the model, the template and the tokenizer that it names.
        with contextlib.suppress(UsageError):  # Its checkpoints open without a config.
            config = read_config(source.run)
            names = [config["model"].get("pretrained"), config["data"].get("chat_template")]
            needs += [*filter(None, names), *{config["data"]["tokenizer"]} - {"bytes"}]
    for path in map(local_path, needs):
        files = filter(Path.is_file, path.iterdir()) if path.is_dir() else ()
        if any(lies_in(own, target) for own in (path, *files)):
            raise UsageError(
                f"--out {target} would replace the files of {path}, which this export's source "
                "needs. Name another folder."
            )


def _check_replaceable(target: Path) -> None:
    """Refuse a target unless it is missing, empty, or an earlier export that nobody touched."""
    if not target.exists():
        return
    if not target.is_dir():
        raise UsageError(f"--out {target} is a file. Name a new folder.")
    if target == Path.cwd() or target.is_mount():
        raise UsageError(f"--out {target} cannot be replaced in one step. Name a folder inside it.")
    receipt = read_object(target / RECEIPT)
    if others := sorted(n for n, stat in _listing(target).items() if receipt.get(n) != stat):
        raise UsageError(
            f"--out {target} holds {others[0]}, which is not as an export left it, and it would "
            "be lost. Name a new or an empty folder."
        )


def _replace(target: Path, new: Path, aside: Path) -> None:
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise
