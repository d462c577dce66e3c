"""Uses `datasets` to list a Hub data set's files, and to read the formats that we do not."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.data import DataSource
from fp8train.data.readers import remote
from fp8train.data.readers.data_file import DataFile, Reading, RowBatch, in_batches
from fp8train.data.readers.locate import kind_of
from fp8train.errors import UsageError, first_line, suggest, warn
from fp8train.hub import Unavailable

_NOT_OF_THE_FORMAT = ("name", "version", "data_dir", "data_files", "description", "features")


def list_split(source: DataSource, split: str) -> tuple[list[DataFile], int | None]:
    """Return a split's files, and its number of rows if the data set's card gives it."""
    for retry in range(remote.RETRIES):  # The client retries downloads, but not all of its API.
        try:
            return _list_split(source, split)
        except Unavailable as error:
            wait = max(min(2**retry, remote.LONGEST_WAIT), remote.asked_wait(error))
        warn(f"the Hub did not list {source.path}. Trying again in {wait} s.")
        time.sleep(wait)
    return _list_split(source, split)


def datasets_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield the numbered rows of one Hub file, as the data set's own loader gives them."""
    loader = reading.file.loader
    assert loader
    with _quiet_datasets() as datasets, remote.hub_errors(reading.file.name):
        files, options = [loader["path"]], loader["options"]
        stream = datasets.load_dataset(
            loader["builder"], data_files=files, split="train", streaming=True, **options
        )
        rows = stream.decode(False) if stream.features else stream  # Images stay undecoded.
        yield from in_batches(((n, row), len(str(row))) for n, row in enumerate(rows, 1))


def hub_images(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Load the "image" and "label" columns of a Hub data set's split. `datasets` caches it."""
    try:
        with _quiet_datasets() as datasets:
            columns = datasets.load_dataset(name, split=split).with_format("numpy")[:]
        return np.asarray(columns["image"], np.uint8), np.asarray(columns["label"])
    except Exception as error:
        raise UsageError(
            f"{name} did not load from the Hub: {first_line(error)}. Check the name and the "
            "network, or give a folder of IDX files as data.path."
        ) from error


def _list_split(source: DataSource, split: str) -> tuple[list[DataFile], int | None]:
    with _quiet_datasets() as datasets, remote.hub_errors(str(source.path)):
        files = {split: source.files} if source.files else None
        try:
            builder = datasets.load_dataset_builder(
                source.path, source.subset, data_files=files, revision=source.revision
            )
        except Exception as error:  # The Hub's client and the loaders share no base class.
            kinds = remote.error_kinds(error)
            if kinds & {"ConnectError", "ConnectTimeout", "OfflineModeIsEnabled"}:
                cause = "the Hub was not reached"  # The name may well be a misspelt path.
            elif remote.is_gated(error) or remote.transient_cause(error):
                raise
            elif files and type(error).__name__ in ("FileNotFoundError", "DataFilesNotFoundError"):
                cause = f"none of its files matches {source.files}"
            else:
                cause = first_line(error)
            raise UsageError(
                f"{source.path} is no file or folder here, and it did not load as a Hub data set: "
                f"{cause}. Check the path, or the name, subset, revision and network."
            ) from error
        if split not in (splits := builder.config.data_files):
            raise UsageError(
                f'{source.path} has no split "{split}". {suggest(split, map(str, splits))}'
            )
        described = not source.files and (builder.info.splits or {}).get(split)
        rows = described.num_examples if described else None
        return list(_data_files(source, builder, splits[split])), rows


def _data_files(source: DataSource, builder: Any, urls: list[str]) -> Iterator[DataFile]:
    """Describe the files at these URLs. We read those whose format needs none of its options."""
    import huggingface_hub

    system: Any = huggingface_hub.HfFileSystem()
    listing = functools.cache(lambda folder: {x["name"]: x for x in system.ls(folder)})
    plain = type(builder.config)()
    options = {
        field.name: value
        for field in dataclasses.fields(plain)
        if field.name not in _NOT_OF_THE_FORMAT
        and (value := getattr(builder.config, field.name)) != getattr(plain, field.name)
    }
    for url in urls:
        member, _, stored = url.rpartition("::")  # An archive's member comes first.
        stored = stored.removeprefix("hf://")
        info = listing(stored.rpartition("/")[0]).get(stored) or system.info(stored)
        path = stored.split("/", 3)[3]
        kind, loader = kind_of(Path(path), source.format), None
        if not source.format and (options or member or kind == "text"):
            by_line = builder.name == "text" and not options and not path.endswith(".zip")
            kind = "lines" if by_line else "datasets"
            loader = None if by_line else {"builder": builder.name, "path": url, "options": options}
        version = [source.path, path, member, info["size"], info.get("blob_id") or url]
        name = f"{source.path}/{path}"
        yield DataFile(name, kind, info["size"], version, system.url(stored), loader=loader)


@contextlib.contextmanager
def _quiet_datasets() -> Iterator[Any]:
    """Import `datasets`, which takes seconds, and silence it until the end of the block."""
    from unittest.mock import patch

    import datasets

    with contextlib.ExitStack() as undo:
        # Or it reports each load, and also asks the Hub's viewer, which is another host.
        off: Any = {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
        undo.enter_context(patch.multiple(datasets.config, **off))
        undo.callback(datasets.logging.set_verbosity, logging.getLogger("datasets").level)
        datasets.logging.set_verbosity(logging.CRITICAL)
        if datasets.is_progress_bar_enabled():
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield datasets
