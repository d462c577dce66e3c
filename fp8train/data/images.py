"""Reads labelled images, from the Hub or MNIST's IDX files. A row is the pixels, then the label."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.schema import MLPConfig
from fp8train.data.dataset import Fork, Position
from fp8train.data.readers import hub_datasets
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.decoding import open_bytes
from fp8train.data.readers.in_store import StoredFiles
from fp8train.data.readers.locate import find_files, is_hub_name
from fp8train.data.shuffle import shuffled
from fp8train.errors import UsageError
from fp8train.stores.urls import in_store

MAX_BYTES = 2**32
_SPLITS = {"train": "train", "test": "t10k|test"}
_DIMENSIONS = {"images": 3, "labels": 1}


class Images:
    """The `Dataset` of a classifier. `path` is a folder of IDX files, or a Hub name."""

    def __init__(self, path: str, model: MLPConfig, seed: int) -> None:
        self.label, self.seed = path, seed
        read = hub_datasets.hub_images if is_hub_name(path) else _read_split
        self.splits = {
            split: self._rows(*read(self.label, split), model) for split in ("train", "test")
        }
        self.size = len(self.splits["train"])

    def _rows(self, images: np.ndarray, labels: np.ndarray, model: MLPConfig) -> np.ndarray:
        if not len(images):
            raise UsageError(f"{self.label} has a split with no images. Check the files.")
        pixels = images.reshape(len(images), -1)
        if pixels.shape[1] != model.features:
            raise UsageError(
                f"the images of {self.label} have {pixels.shape[1]} pixels, not "
                f"model.features={model.features}. Pass model.features={pixels.shape[1]}."
            )
        if labels.min() < 0 or labels.max() >= model.classes:
            raise UsageError(
                f"the labels of {self.label} run from {labels.min()} to {labels.max()}, and must "
                f"lie from 0 to below model.classes={model.classes}. Raise model.classes."
            )
        return np.column_stack([pixels, labels.astype(np.min_scalar_type(labels.max()))])

    def start(self) -> Position:
        return {"data": 0}

    def batch(
        self,
        position: Position,
        size: int,
        only: Sequence[int] | None = None,
        fork: Fork | None = None,
    ) -> tuple[np.ndarray, Position]:
        wanted = range(size) if only is None else only
        places = (divmod(position["data"] + n, self.size) for n in wanted)
        chosen = [shuffled(index, self.size, f"{self.seed}/{epoch}") for epoch, index in places]
        return self.splits["train"][chosen].astype(np.int32), {"data": position["data"] + size}

    def whole_split(self, split: str, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a split in padded batches, each with a mask of its real rows."""
        for first in range(0, len(self.splits[split]), size):
            rows = self.splits[split][first : first + size].astype(np.int32)
            real = (np.arange(size) < len(rows)).astype(np.int32)
            yield np.pad(rows, ((0, size - len(rows)), (0, 0))), real

    def identity(self) -> dict[str, Any]:
        return {"seed": self.seed, "data": {"content": self._digest("train")}}

    def held_out_identity(self) -> dict[str, str]:
        return {"data": self._digest("test")}

    def _digest(self, split: str) -> str:
        return hashlib.sha256(self.splits[split].tobytes()).hexdigest()[:16]

    def describe(self, rows_drawn: int, start: Position | None = None) -> list[dict[str, Any]]:
        rows_drawn += (start or self.start())["data"]
        counts = {f"{split}_images": len(rows) for split, rows in self.splits.items()}
        return [{"name": "data", "path": self.label, **counts, "epochs": rows_drawn / self.size}]


def _read_split(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the images and the labels of "train" or "test" from a folder of IDX files."""
    stored = StoredFiles(folder) if in_store(folder) else None
    files = stored.found if stored else find_files(folder)
    paths = {kind: _choose(folder, files, split, kind) for kind in _DIMENSIONS}
    if stored:
        paths = {kind: stored.download(path) for kind, path in paths.items()}
    images, labels = (_read(path, kind) for kind, path in paths.items())
    if len(images) != len(labels):
        raise UsageError(
            f"{paths['images']} has {len(images):,} images, but {paths['labels']} has "
            f"{len(labels):,} labels. Use the two files of one split."
        )
    return images, labels


def _choose(folder: str, files: list[Path], split: str, kind: str) -> Path:
    """Pick the file that holds a split's images or labels.

    Downloads differ in punctuation, and may hold each file both packed and unpacked.
    """
    pattern = re.compile(rf"({_SPLITS[split]})[-_. ]{kind}", re.IGNORECASE)
    found: dict[str, Path] = {}
    for file in files:
        if match := pattern.search(file.name):
            found.setdefault(file.name[: match.start()], file)
    if len(found) > 1:
        names = " and ".join(file.name for file in found.values())
        raise UsageError(f"{folder} holds several data sets: {names}. Give a glob that picks one.")
    if not found:
        usual = f"{_SPLITS[split].partition('|')[0]}-{kind}-idx{_DIMENSIONS[kind]}-ubyte"
        raise UsageError(
            f"{folder} has no file like {usual}. Give a folder with MNIST's four IDX files."
        )
    return found.popitem()[1]


def _read(path: Path, kind: str) -> np.ndarray:
    dimensions = _DIMENSIONS[kind]
    with open_bytes(Reading(DataFile.local(path))) as (file, _):
        header = file.read(4 + 4 * dimensions)
        if header[:4] != bytes([0, 0, 8, dimensions]):
            raise UsageError(
                f"{path} is not an IDX file of {kind}: it starts with {header[:4].hex()!r}, "
                f"not '0000080{dimensions}'. Check that the files are not swapped."
            )
        if len(header) < 4 + 4 * dimensions:
            raise UsageError(f"{path} is cut short, within its header. Fetch it again.")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        size = math.prod(shape)
        if size > MAX_BYTES:
            raise UsageError(f"{path} claims {size:,} bytes, and at most 4 GiB are read.")
        content = file.read(size + 1)
    if len(content) != size:
        fault = "is cut short" if len(content) < size else "is longer than its header says"
        raise UsageError(
            f"{path} {fault}: it should hold {size:,} bytes of {kind}. Fetch it again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)
