"""Reads the tensors' statistics back from TensorBoard's files, which may be huge or cut short."""

import collections
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event

from fp8train.config.limits import MOST_LAYERS
from fp8train.tracking.tags import LOAD, WORST_EXPERT
from fp8train.tracking.tensors import Tensor

MOST_STEPS, MOST_BYTES = 2000, 300 * 2**20
"""Beyond either, an even sample of the logged steps is read."""

SHARES = ("overflow", "underflow")
_LOAD = rf"{LOAD}/layer_([0-9]{{1,6}})/expert_([0-9]{{1,6}})"
_SUMMARY, _RESTART = 0x2A, 0x3A  # the keys of an Event's fields `summary` and `session_log`


class _Record(NamedTuple):
    """Where an event of scalars, or of diagnostics, lies in a file."""

    path: Path
    offset: int
    length: int
    step: int
    diagnostics: bool


class History:
    """A run's overflow and underflow by step and tensor, and its last diagnostics."""

    def __init__(self, folder: Path) -> None:
        """Read a run's TensorBoard folder."""
        records = _index(folder)
        by_step = collections.defaultdict(list)
        for record in records:
            if not record.diagnostics:
                by_step[record.step].append(record)
        self.logged = logged = len(by_step)  # steps in the files, of which `steps` may be a sample
        size = sum(record.length for own in by_step.values() for record in own)
        count = min(logged, MOST_STEPS, 2 + logged * MOST_BYTES // max(size, 1))
        self.steps = np.array(sorted(by_step), int)[np.linspace(0, logged - 1, count, dtype=int)]

        columns: dict[str, int] = collections.defaultdict(lambda: len(columns))
        rows = []
        for step in self.steps:
            values = list(_values(by_step[step]))
            places = np.array([columns[value.tag] for value in values], int)
            rows.append((places, np.array([value.simple_value for value in values], np.float32)))
        table = np.full((count, len(columns) + 1), np.nan, np.float32)  # The last stays NaN.
        for row, (places, numbers) in zip(table, rows, strict=True):
            row[places] = numbers

        named = {_name(tag): column for tag, column in columns.items()}
        self.tensors = sorted({x for statistic, x in named if x and statistic in SHARES})

        def by_tensor(statistic: str) -> np.ndarray:
            return table[:, [named.get((statistic, tensor), -1) for tensor in self.tensors]]

        # Each is steps by tensors, with NaN where none is logged.
        self.shares = {cause: by_tensor(cause) for cause in SHARES}
        self.experts = {cause: by_tensor(WORST_EXPERT[cause]) for cause in SHARES}  # the worst one
        self.loads = _loads(columns, table)  # steps by layers by experts

        last = [record for record in records if record.diagnostics][-1:]
        self.diagnosed = last[0].step if last else None
        self.error: dict[Tensor, float] = {}
        self.outrun: dict[Tensor, float] = {}
        self.exponents: dict[Tensor, dict[float, float]] = {}
        for value in _values(last):
            statistic, tensor = _name(value.tag)
            if tensor and statistic == "exponents":
                bins = zip(value.histo.bucket_limit, value.histo.bucket, strict=False)
                self.exponents[tensor] = dict(bins)
            elif tensor and statistic in ("error", "outrun"):
                getattr(self, statistic)[tensor] = value.simple_value


def _loads(columns: Mapping[str, int], table: np.ndarray) -> np.ndarray | None:
    found = ((re.fullmatch(_LOAD, tag), column) for tag, column in columns.items())
    places = {(int(match[1]), int(match[2])): column for match, column in found if match}
    shape = np.max([*places, (0, 0)], axis=0) + 1
    layers = sorted({layer for layer, _ in places})
    if not places or len(places) != len(layers) * shape[1] or shape[0] > MOST_LAYERS:
        return None
    loads = np.full((len(table), *shape), np.nan)  # A dense layer has none.
    own = table[:, [places[at] for at in sorted(places)]]
    loads[:, layers] = own.reshape(-1, len(layers), shape[1])
    return loads


def _name(tag: str) -> tuple[str, Tensor | None]:
    statistic, _, tensor = tag.partition("/")
    return statistic, Tensor.parse(tensor)


def _values(records: list[_Record]) -> Iterator[Any]:
    for record in records:
        with record.path.open("rb") as file:
            file.seek(record.offset)
            try:
                yield from Event.FromString(file.read(record.length)).summary.value
            except DecodeError:
                continue


def _index(folder: Path) -> list[_Record]:
    """Locate each step's events, leaving out those that a resumed run has logged anew."""
    records: list[_Record] = []
    for path in sorted(folder.glob("events.out.tfevents.*"), key=_started):
        for offset, length, head in _frames(path):
            step, key = _peek(head)
            if key == _RESTART:
                records = [record for record in records if record.step < step]
            elif key == _SUMMARY and step:
                records.append(_Record(path, offset, length, step, b"error/" in head))
    return records


def _started(path: Path) -> float:
    """Return the time of the file's first event. A copy may have lost its modification time."""
    head = next(_frames(path), (0, 0, b""))[2]
    return struct.unpack_from("<d", head.ljust(9, b"\0"), 1)[0]


def _frames(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Yield the offset, the length and the first bytes of each whole TFRecord's event.

    A record is a length and its checksum, the event, and its checksum.
    """
    size, offset = path.stat().st_size, 12
    with path.open("rb") as file:
        while offset < size:
            file.seek(offset - 12)
            start = file.read(12 + 40)
            length = int.from_bytes(start[:8], "little")
            if not 0 < length <= size - offset - 4:
                return
            yield offset, length, start[12 : 12 + length]
            offset += length + 16


def _peek(head: bytes) -> tuple[int, int | None]:
    """Decode an event's step and the key of its next field, without parsing the whole event."""
    step, rest = 0, iter(head[9:])  # The first nine bytes are the time.
    if (key := next(rest, None)) != 0x10:
        return 0, key
    for place, byte in enumerate(rest):
        step |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return step % 2**31, next(rest, None)
