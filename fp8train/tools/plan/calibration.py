"""Replaces a card's efficiency factors with those that `fp8train bench --json` measured."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scipy.optimize import brentq

from fp8train.config.hardware import Hardware
from fp8train.config.parse import Positive, convert
from fp8train.config.schema import Config
from fp8train.costs.rates import Rates
from fp8train.errors import UsageError, first_line, warn
from fp8train.tools.plan.timing import timing_of
from fp8train.tools.plan.tracing import trace

_MAX_BYTES = 2**20


def calibrated(card: Hardware, path: Path) -> Hardware:
    """Return `card` with the efficiency factors that the result at `path` implies."""
    report = _read(path)
    try:
        if not card.describes(report["device"]):
            raise UsageError(
                f"it was measured on {report['device']}, and says nothing of {card.name}. Run "
                "bench on that card, or choose another with hardware=..."
            )
        found = dict(_factors(card, report))
    except UsageError as error:
        raise UsageError(f"--bench {path}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"--bench {path} is not a whole result of `fp8train bench --json` "
            f"({type(error).__name__}: {first_line(error)}). Run bench again."
        ) from None
    if not found:
        raise UsageError(f"--bench {path} times neither bf16 nor fp8. Run bench with both.")
    warn(f"from {path}: " + ", ".join(f"efficiency.{k}={x:.2f}" for k, x in found.items()))
    return _with(card, **found)


def _read(path: Path) -> Any:
    try:
        if path.is_file() and path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is over 1 MiB")
        return json.loads(path.read_bytes())  # From bytes, it reads UTF-16 and skips a BOM.
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"--bench {path} cannot be read as JSON: {first_line(error)}. Write it with "
            "`fp8train bench --rates --json > FILE`."
        ) from None


def _factors(card: Hardware, report: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each factor that the report measured, under its name in `hardware.efficiency`."""
    rates = Rates(card)
    peaks = {
        "bf16": rates.bf16_peak,
        "fp8": rates.fp8_peak,
        "attention": rates.bf16_peak,
        "memory": card.memory_bytes_per_second,
        "link": card.link_bytes_per_second,
        "network": card.network_bytes_per_second,
    }
    measured = report.get("rates")
    if measured is None:
        timed = {x["recipe"]: x for x in report["results"] if not x["emulated"]}
        results = {name: timed[name] for name in ("bf16", "fp8") if name in timed}
        if not report["dim"]:
            for name, result in results.items():  # An FP8 step has bf16 matmuls too.
                factor = _solve(card, name, report["configs"][name], result["median_seconds"])
                card = _with(card, **{name: factor})
                yield name, factor
            return
        measured = {name: x["tflops"] * 1e12 / report["devices"] for name, x in results.items()}
    for name, rate in measured.items():
        share = convert(Positive, rate, name) / peaks[name]  # type: ignore[operator]
        if share > 1:
            raise UsageError(f"its {name} rate is {share:.0%} of the card's peak. Check the peak.")
        yield name, share


def _solve(card: Hardware, name: str, settings: dict[str, Any], seconds: Any) -> float:
    """Find the efficiency factor at which the step's predicted time equals the measured one."""
    seconds = convert(Positive, seconds, "median_seconds")
    step = trace(convert(Config, settings | {"hardware": asdict(card)}, "configs"))

    def excess(factor: float) -> float:
        return timing_of(step, Rates(_with(card, **{name: factor}))).seconds - seconds

    try:
        return brentq(excess, 0.01, 1)
    except ValueError:  # The prediction is on the same side at both ends.
        raise UsageError(
            f"no rate of {name} matmuls explains its step of {seconds:.3g} s. Time a larger "
            "model, or pass --rates to bench."
        ) from None


def _with(card: Hardware, **factors: float) -> Hardware:
    assert card.efficiency
    return replace(card, efficiency=replace(card.efficiency, **factors))
