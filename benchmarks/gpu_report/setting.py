"""What the report's parts are given: their sizes, and what earlier parts have found."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8train.files import read_object

Rows = Iterator[tuple[str, str]]
WRONG = "WRONG"


@dataclass(frozen=True)
class Size:
    """Each part's overrides or shapes."""

    trained: str
    steps: int
    timed: str
    gemms: dict[str, tuple[int, int, int, int]]
    attention: tuple[int, ...]  # rows, length, key heads, queries for each, and their size
    lora: str
    checked: str
    experts: str
    dim: int
    norm: tuple[int, int]
    rounds: int


FULL = Size(
    trained="model=llama_1b batch_size=8 seq_len=2048 optimizer.lr=3e-4",
    steps=200,
    timed="model=llama_8b model.layers=4 model.remat=none batch_size=2 seq_len=8192",
    gemms={"dense": (1, 8192, 4096, 14_336), "grouped": (32, 4096, 2048, 1536)},
    attention=(2, 8192, 8, 4, 128),
    lora="",
    checked="model.layers=2 model.width=1024 model.heads=8 seq_len=1024",
    experts="model=qwen3_30b_a3b model.layers=2 batch_size=4 seq_len=4096",
    dim=8192,
    norm=(32_768, 4096),
    rounds=10,
)
_TINY = "model.layers=1 model.width=64 batch_size=8 seq_len=16"
SMALL = Size(
    trained=f"{_TINY} data.max_tokens=20000",
    steps=10,
    timed=_TINY,
    gemms={"dense": (1, 128, 128, 128), "grouped": (2, 128, 128, 128)},
    attention=(1, 128, 1, 2, 64),
    lora=f"model=tiny {_TINY} model.vocab_size=256",
    checked=_TINY,
    experts=f"model=tiny_moe {_TINY}",
    dim=64,
    norm=(64, 256),
    rounds=2,
)


@dataclass(frozen=True)
class Setting:
    """A part's size, and a scratch folder that all parts of one report share."""

    size: Size
    folder: Path

    def keep(self, name: str, found: dict[str, Any]) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(found))

    def kept(self, name: str) -> dict[str, Any]:
        """What an earlier part has kept; empty if that has not run."""
        return read_object(self.folder / f"{name}.json")
