"""What a checkpoint says of itself. `docs/checkpoints.md` specifies the format."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fp8train.data.dataset import Fork
from fp8train.errors import Failure, UsageError, first_line

FORMAT_VERSION = 1
COMPACT_VERSION = 2
"""The format of a compact state. A release that knows only format 1 would take it for damage."""


class Damaged(Failure):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Progress:
    """The item "position": how far the run has come."""

    step: int
    rows: dict[str, int]
    skipped: int = 0
    skipped_in_a_row: int = 0
    fork: Fork | None = None  # only for a branch whose data differs from its parent's

    def tokens(self, seq_len: int) -> int:
        return sum(self.rows.values()) * seq_len + (self.fork.other_tokens if self.fork else 0)


@dataclass(frozen=True)
class Manifest:
    """The item "manifest": what the checkpoint holds, and for which run."""

    identity: dict[str, Any]  # the model and the data; a resume must match it
    precision: dict[str, Any]  # the recipe that the scales belong to
    arrays: dict[str, dict[str, Any]]  # each array's shape, type and checksum, by item
    format_version: int = FORMAT_VERSION
    optimizer: str | None = None  # see `optimizer_tag`
    base: dict[str, Any] | None = None  # the frozen model, if the weights are adapters: see `Base`

    @property
    def compact(self) -> bool:
        """Whether the state is that of `optimizer.compact`."""
        return self.format_version == COMPACT_VERSION


def optimizer_tag(name: str) -> str | None:
    """Name an optimizer for a manifest. AdamW and SGD go unnamed: their arrays tell them apart."""
    return None if name in ("adamw", "sgd") else name


def seal(record: Manifest | Progress) -> dict[str, Any]:
    content = {key: value for key, value in asdict(record).items() if value is not None}
    return content | {"sha256": _digest(content)}


def read_manifest(checkpoint: Path) -> Manifest:
    content = _read(checkpoint, "manifest")
    version = content.get("format_version")  # Before the seal, which a newer format may change.
    if isinstance(version, int) and version > COMPACT_VERSION:
        raise UsageError(
            f"{checkpoint} has format version {version}, and this fp8train "
            f"reads up to version {COMPACT_VERSION}. Upgrade fp8train."
        )
    return Manifest(**_unseal(content, "manifest"))


def read_progress(checkpoint: Path) -> Progress:
    content = _unseal(_read(checkpoint, "position"), "position")
    fork = content.pop("fork", None)
    return Progress(**content, fork=fork and Fork(**fork))


def _read(checkpoint: Path, item: str) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / item / "data.json").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise Damaged(f"its {item} is unreadable: {first_line(error)}") from error


def _unseal(content: dict[str, Any], item: str) -> dict[str, Any]:
    if content.pop("sha256", None) != _digest(content):
        raise Damaged(f"its {item} does not match its checksum")
    return content


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
