"""Writes a source as a Hugging Face model folder or a PEFT adapter, whole or not at all."""

import contextlib
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fp8train.errors import Failure, UsageError, first_line, warn
from fp8train.files import lies_in, make_folder, read_object, write_atomically
from fp8train.hub import local_path
from fp8train.inference import peft
from fp8train.inference.runner import Runner
from fp8train.inference.served import quantize_rows
from fp8train.inference.source import Source
from fp8train.models import quantized
from fp8train.models.hub_config import family_of, to_config_json
from fp8train.models.huggingface import HubTensor, tensors
from fp8train.models.stored import Read
from fp8train.models.weight_files import INDEX, SINGLE
from fp8train.runs.folder import read_config
from fp8train.runs.needs import naming_plugins

SHARD_BYTES = 2 * 2**30  # The host holds one shard at a time.
RECEIPT = ".fp8train-export.json"  # what an export wrote, so that a later one may replace it

Shard = dict[str, np.ndarray]


def export(source: Source, out: str, dtype: str | None, *, adapter: bool = False) -> dict[str, Any]:
    """Write `source` to the folder `out`, and describe it. With no `dtype`, tensors keep theirs.

    The `dtype` "fp8" is that of the layers' projections. The other tensors are then bfloat16.
    Any adapters are merged into their wide base, unless only the `adapter` is asked for.
    """
    adapters = peft.PeftExport(source) if adapter else None
    with naming_plugins(source.run):
        # A server takes the context as it stands, even where YaRN stretches it.
        model = replace(source.model, context=source.model.longest or None)
        config = to_config_json(model) | source.text.token_ids()
    _, family = family_of(config)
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
        if adapters:
            shards = _shards(adapters.tensors(family), adapters.reader(read), dtype, math.inf)
            written = _write_weights(folder, shards, peft.WEIGHTS)
            _write_json(folder / peft.CONFIG, adapters.config(family))
        else:
            read = source.tuning.merged(source.model, read)
            shards = _shards(tensors(source.model, family), read, dtype, SHARD_BYTES)
            written = _write_weights(folder, shards, SINGLE)
            config |= dict.fromkeys(("dtype", "torch_dtype"), written["dtype"])
            if dtype == "fp8":
                served = quantized.served(routers=bool(source.model.experts))
                config["quantization_config"], written["dtype"] = served, dtype
            _write_json(folder / "config.json", config)
        source.text.write(folder, ends_with_answer=adapter and source.chatted)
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


def _shards(
    wanted: Iterator[HubTensor], read: Read, dtype: str | None, most: float
) -> Iterator[Shard]:
    shard: Shard = {}
    whole = functools.lru_cache(1)(lambda *which: np.asarray(read(*which)))  # for all its experts
    for tensor in wanted:
        arrays = _converted(tensor, tensor.among(whole(tensor.part.name, tensor.layer)), dtype)
        if shard and sum(x.nbytes for x in (*shard.values(), *arrays.values())) > most:
            yield shard
            shard.clear()
        shard |= arrays
    yield shard


def _converted(tensor: HubTensor, stored: np.ndarray, dtype: str | None) -> Shard:
    """Convert a tensor to the export's type. In FP8 it comes with its scales."""
    if dtype == "fp8" and tensor.part.inputs and tensor.part.layers:
        if not np.isfinite(stored).all():
            raise UsageError(f"{tensor.name} is not finite, so it has no scale. Use another step.")
        values, scales = map(np.asarray, quantize_rows(tensor.theirs(stored)))
        return {tensor.name: values, tensor.name + quantized.SCALES[0]: scales}
    wide = "bfloat16" if dtype == "fp8" else dtype or stored.dtype
    with np.errstate(over="ignore"):
        array = tensor.theirs(stored.astype(jnp.dtype(wide), copy=False))
    if dtype == "float16" and not np.isfinite(array).all():
        raise UsageError(f"{tensor.name} does not fit float16. Use --dtype bfloat16.")
    return {tensor.name: array}


def _write_weights(folder: Path, shards: Iterator[Shard], single: str) -> dict[str, Any]:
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
        parameters += sum(x.size for n, x in shard.items() if not n.endswith(quantized.SCALES))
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
    stats = {path.name: path.lstat() for path in folder.iterdir() if path.name != RECEIPT}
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
