"""Reads labelled images from a folder of IDX files, the format of MNIST."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.decoding import open_bytes
from fp8train.data.readers.locate import find_files
from fp8train.errors import UsageError

MAX_BYTES = 2**32
_SPLITS = {"train": "train", "test": "t10k|test"}
_DIMENSIONS = {"images": 3, "labels": 1}


def read_split(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the images and the labels of the split "train" or "test"."""
    files = find_files(folder)
    paths = {kind: _choose(folder, files, split, kind) for kind in _DIMENSIONS}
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
