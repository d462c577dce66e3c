"""Times contenders in turns, so that a busy moment or a hot card slows them all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Contender:
    """A compiled function to be timed, with its peak memory."""

    run: Callable[[], Any]
    peak_bytes: int  # on one device, read from the compile
    emulated: bool = False


def interleave(
    runs: Mapping[str, Callable[[], Any]], rounds: int, burst: int = 1
) -> dict[str, np.ndarray]:
    """Time the functions in turns, and return each one's seconds a call in each round.

    A `burst` of calls hides the host's delay.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(burst - 1):
                run()
            jax.block_until_ready(run())
            seconds[name].append((time.perf_counter() - start) / burst)
    return {name: np.array(times[_WARM_UP_ROUNDS:]) for name, times in seconds.items()}


def results_of(
    contenders: Mapping[str, Contender],
    rounds: int,
    burst: int,
    tokens: int,
    flops: float,
    peak: float | None,
) -> list[dict[str, Any]]:
    """Time the contenders, and return a result for each. `peak` is all devices' FLOP/s."""
    runs = {name: contender.run for name, contender in contenders.items()}
    seconds = interleave(runs, rounds, burst)

    def result(name: str) -> dict[str, Any]:
        low, median, high = map(float, np.percentile(seconds[name], [25, 50, 75]))
        ratio = float(np.median(seconds[name] / seconds["bf16"])) if "bf16" in seconds else None
        return {
            "recipe": name,
            "emulated": contenders[name].emulated,
            "median_seconds": median,
            "quartile_seconds": [low, high],
            "tokens_per_second": tokens / median,
            "tflops": flops / median / 1e12,
            "peak_share": flops / median / peak if peak else None,
            "peak_bytes": contenders[name].peak_bytes,
            "time_ratio_to_bf16": ratio,
        }

    return list(map(result, seconds))
