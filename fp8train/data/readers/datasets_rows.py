"""What `datasets` reads for us: Hub files of other formats than ours, and images."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from fp8train.data.readers.data_file import Batch, Reading, in_batches
from fp8train.data.readers.remote import patiently
from fp8train.errors import UsageError, first_line


def quiet_datasets() -> Any:
    """Import `datasets` and silence it. This waits until needed, because it takes seconds."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or it reports each load.
    import datasets
    import huggingface_hub

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    huggingface_hub.logging.set_verbosity_error()
    datasets.config.USE_PARQUET_EXPORT = False  # Or it also asks the Hub's viewer, another host.
    return datasets


def datasets_batches(reading: Reading) -> Iterator[Batch]:
    """Yield the numbered rows of one Hub file, as the data set's own loader gives them."""
    loader, rows, done = reading.file.loader, None, 0
    assert loader

    def following() -> Any:
        nonlocal rows
        own, rows = rows, None  # After a fault the stream is opened again, at the same row.
        if own is None:
            stream = quiet_datasets().load_dataset(
                loader["builder"],
                data_files=[loader["path"]],
                split="train",
                streaming=True,
                **loader["options"],
            )
            # Images and audio beside the text stay undecoded.
            own = itertools.islice(stream.decode(False) if stream.features else stream, done, None)
        row, rows = next(own, None), own
        return row

    def sized() -> Iterator[tuple[tuple[int, Any], int]]:
        nonlocal done
        while (row := patiently(following, reading.file.name)) is not None:
            done += 1
            yield (done, row), len(str(row))

    return in_batches(sized())


def hub_images(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Load the "image" and "label" columns of a Hub data set's split. `datasets` caches it."""
    datasets = quiet_datasets()
    try:
        columns = datasets.load_dataset(name, split=split).with_format("numpy")[:]
        return np.asarray(columns["image"], np.uint8), np.asarray(columns["label"])
    except Exception as error:
        raise UsageError(
            f"{name} did not load from the Hub: {first_line(error)}. Check the name and the "
            "network, or give a folder of IDX files as data.path."
        ) from error
