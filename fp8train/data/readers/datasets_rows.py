"""Rows that `datasets` streams: Hub data sets, Parquet and Arrow."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.schema import DataSource
from fp8train.data.readers.decoding import open_bytes
from fp8train.errors import UsageError, first_line


def _datasets() -> Any:
    """Import `datasets` and silence it. This waits until needed, because it takes seconds."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or it reports each load.
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


def _numbered(stream: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    # Images and audio beside the text stay undecoded.
    return enumerate(stream.decode(False) if stream.features else stream, 1)


def hub_rows(source: DataSource) -> Iterator[tuple[int, dict[str, Any]]]:
    datasets = _datasets()
    try:
        stream = datasets.load_dataset(
            source.path,
            source.subset,
            split=source.split or "train",
            revision=source.revision,
            streaming=True,
        )
        yield from _numbered(stream)
    except Exception as error:  # The Hub's client and the file readers share no base class.
        unreached = isinstance(error, FileNotFoundError | ConnectionError)
        cause = "it was not found, or the Hub was not reached" if unreached else first_line(error)
        raise UsageError(
            f"{source.path} is no file or folder here, and it did not load as a Hub data set: "
            f"{cause}. Check the path, or the name, subset, split and network."
        ) from error


def columnar_rows(path: Path, kind: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the numbered rows of a "parquet" or an "arrow" file."""
    datasets = _datasets()
    with _seekable(path) as local:
        try:
            if kind == "parquet":
                stream = datasets.IterableDataset.from_parquet(str(local))
            else:
                stream = datasets.IterableDataset.from_file(str(local))
            yield from _numbered(stream)
        except Exception as error:
            raise UsageError(
                f"{path} is not valid {kind.title()}: {first_line(error)}. Write or fetch it again."
            ) from error


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """Give a temporary path to the file, decompressed and under a plain name.

    `datasets` reads a name as a pattern or a URL.
    """
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, "rows")
        with open_bytes(path) as file:
            if isinstance(file, io.BufferedReader):
                local.symlink_to(path.resolve())
            else:
                with local.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        yield local


def hub_images(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Load the "image" and "label" columns of a Hub data set's split. `datasets` caches it."""
    datasets = _datasets()
    try:
        columns = datasets.load_dataset(name, split=split).with_format("numpy")[:]
        return np.asarray(columns["image"], np.uint8), np.asarray(columns["label"])
    except Exception as error:
        raise UsageError(
            f"{name} did not load from the Hub: {first_line(error)}. Check the name and the "
            "network, or give a folder of IDX files as data.path."
        ) from error
