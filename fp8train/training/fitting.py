"""Works out the `seq_len` and the `batch_size` that are `auto`. Needs no JAX."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fp8train.config.model import ModelConfig
from fp8train.config.schema import AUTO, Config
from fp8train.runs.settings import USUAL_BATCH, USUAL_LENGTH

UPDATES = 30  # that a small set gets, if it has enough documents
SHORTEST = 128  # tokens in a row. The kernels take its multiples.
_MICROBATCH_TOKENS = 4096  # on one device, unless a row has more

Mesh = Mapping[str, int]


def is_auto(config: Config) -> bool:
    """Whether a size is `auto`, and still to be worked out."""
    return AUTO in config.blanks and not {"seq_len", "batch_size"}.isdisjoint(config.blanks)


def assumed(config: Config, mesh: Mesh) -> Config:
    """Assume the usual sizes for those that are `auto`. They stay blanks."""
    sizes = {"batch_size": _batches(config, mesh)[0], "seq_len": _within(config, USUAL_LENGTH)}
    return _trying(config, sizes) if is_auto(config) else config


def row_length(config: Config, tokens: int, longest: int) -> Config:
    """Choose a `seq_len` that holds the `longest` conversation. Few `tokens` get short rows."""
    whole = _within(config, longest - 1 + -(longest - 1) % SHORTEST)
    if not is_auto(config):  # A default that would cut a conversation becomes `auto`.
        grown = _trying(config, {"seq_len": max(whole, config.seq_len)})
        return config if grown == config else replace(grown, blanks=(AUTO, *config.blanks))
    length = USUAL_LENGTH
    while length > SHORTEST and tokens * (config.epochs or 1) < length * USUAL_BATCH * UPDATES:
        length //= 2
    return _trying(config, {"seq_len": max(_within(config, length), whole)})


def batched(config: Config, mesh: Mesh, cut: Callable[[Config], Any]) -> tuple[Any, Config]:
    """Cut the data, and choose the largest batch that leaves `UPDATES`, or else fill rows less."""
    data, batches = cut(config), _batches(config, mesh)

    def updates(batch: int) -> float:
        """Under `steps` or `tokens`, it is enough that no batch holds a row twice."""
        return data.size * (config.epochs or UPDATES) // batch

    fill = config.seq_len
    while "data.fill" in config.blanks and data.packed and updates(batches[-1]) < UPDATES:
        if (fill := fill * 2 // 3) < 2:
            break
        data = cut(config := _trying(config, {"data.fill": fill}))
    batch = next((n for n in batches if updates(n) >= UPDATES), batches[-1])
    config = _trying(config, {"batch_size": batch})
    config = in_microbatches(config, mesh)
    if config.epochs and config.epochs > 1 and data.size // batch < 50:  # It may overfit in one.
        every = max(-(-data.size // batch), int(updates(batch)) // 20, 10)
        config = _trying(config, {"eval.every": every})
    return data, config


def in_groups(config: Config, mesh: Mesh, group: int, length: int) -> Config:
    """Choose a `batch_size` of whole groups of samples, and a `seq_len` of at least `length`."""
    step, config = SHORTEST if length > SHORTEST // 2 else 16, _trying(config, {"accumulate": 1})
    unit = math.lcm(group, _shards(config, mesh) * config.accumulate)
    sizes = {"seq_len": _within(config, length + -length % step)}
    sizes["batch_size"] = max(USUAL_BATCH * group // unit, 1) * unit
    return in_microbatches(_trying(config, sizes), mesh)


def in_microbatches(config: Config, mesh: Mesh) -> Config:
    """Choose an `accumulate` that gives a device a few thousand tokens at a time."""
    return _split(config, mesh, max(_MICROBATCH_TOKENS * _parts(config) // config.seq_len, 1))


def smaller(config: Config, mesh: Mesh) -> Config | None:
    """The next config to try, where this one does not fit the memory. Rows are cut last."""
    unit = math.lcm(SHORTEST, _parts(config))
    shorter = config.seq_len * 3 // 4 // unit * unit
    tries = (
        _split(config, mesh, 1),
        _trying(config, {"model.remat": "full"}),
        _trying(config, {"seq_len": shorter or config.seq_len}),
    )
    return next((other for other in tries if other != config), None)


def _trying(config: Config, values: Mapping[str, Any]) -> Config:
    """Set those of `values` that are blanks of the config. They stay blanks."""
    changed = config.having({key: x for key, x in values.items() if key in config.blanks})
    return replace(changed, blanks=config.blanks)


def _within(config: Config, length: int) -> int:
    """Round a length up to one that the mesh can split, but no further than the model reads."""
    model, parts = config.model, _parts(config)
    length += -length % parts
    longest = (isinstance(model, ModelConfig) and model.longest) or length
    return min(length, max(longest - longest % parts, parts))


def _parts(config: Config) -> int:
    return config.mesh_shape.context if config.mesh_shape else 1


def _shards(config: Config, mesh: Mesh) -> int:
    """The fewest rows that split over the mesh."""
    return next(n for n in itertools.count(1) if not config.rules.batch_fault(n, 1, mesh))


def _batches(config: Config, mesh: Mesh) -> list[int]:
    """The sizes that a batch may have, the largest first."""
    if "batch_size" not in config.blanks:
        return [config.batch_size]
    unit = _shards(config, mesh) * config.accumulate
    return list(range(max(USUAL_BATCH // unit, 1) * unit, 0, -unit))


def _split(config: Config, mesh: Mesh, rows: int) -> Config:
    """Choose the least gradient accumulation that gives a device at most `rows` at a time."""
    each = max(config.batch_size // _shards(config, mesh), 1)
    count = next(n for n in itertools.count(1) if each % n == 0 and each // n <= rows)
    return _trying(config, {"accumulate": count})
