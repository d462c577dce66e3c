"""Labelled images, addressed by position as a `Corpus` is. A row is the pixels, then the label."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fp8train.config.schema import MLPConfig
from fp8train.data.dataset import Fork, Position
from fp8train.data.readers import hub_datasets, idx
from fp8train.data.readers.locate import is_hub_name
from fp8train.data.shuffle import shuffled
from fp8train.errors import UsageError


class Images:
    """The `Dataset` of a classifier. `path` is a folder of IDX files, or a Hub name."""

    def __init__(self, path: str, model: MLPConfig, seed: int) -> None:
        self.label, self.seed = path, seed
        read = hub_datasets.hub_images if is_hub_name(path) else idx.read_split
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
