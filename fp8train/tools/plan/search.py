"""Ranks the candidates, and finds what would fit if none does."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fp8train.config.memory import usable_bytes
from fp8train.config.objectives import GRPOConfig
from fp8train.costs.rates import Rates
from fp8train.errors import UsageError
from fp8train.parallel.memory import peak_bytes
from fp8train.tools.plan import offload, sampling
from fp8train.tools.plan.descent import EXHAUSTIVE_UP_TO, least
from fp8train.tools.plan.memory import Memory, memory_of, with_prefetch
from fp8train.tools.plan.space import Candidate, Space
from fp8train.tools.plan.timing import Timing, timing_of
from fp8train.tools.plan.tracing import Sketches, TracedStep, trace
from fp8train.tools.verify.report import compile_step
from fp8train.tracking.console import progress

_COMPILES = 3  # the most that `confirm` tries


@dataclass(frozen=True)
class Estimate:
    """A candidate's predicted memory and step time."""

    candidate: Candidate
    memory: Memory
    timing: Timing
    usable_bytes: float  # of a device
    sketched: bool
    emulated: bool  # whether any dot on FP8 values runs in a wider type
    caveats: tuple[str, ...]  # where the prediction is known to be wrong
    sampling_seconds: float
    compiled_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return self.timing.seconds + self.sampling_seconds

    @property
    def fits(self) -> bool:
        return (self.compiled_bytes or self.memory.peak) <= self.usable_bytes

    @property
    def order(self) -> tuple[bool, float]:
        """The sort key: those that fit, fastest first, and then the others, smallest first."""
        return not self.fits, self.seconds if self.fits else self.memory.peak


def estimate(space: Space, candidate: Candidate, sketches: Sketches | None = None) -> Estimate:
    """Predict a candidate's memory and time, from a sketch or else from a trace of its own."""
    step = sketches(candidate) if sketches else trace(space.configure(candidate))
    rates, usable = Rates(space.config.hardware), usable_bytes(space.config.hardware)
    memory, host_bytes = offload.applied(space.config, step, memory_of(step))
    memory, timing = with_prefetch(step, memory, rates, usable), timing_of(step, rates, host_bytes)
    memory, sampled = sampling.applied(space.configure(candidate), step, memory)
    emulated, caveats = step.program.emulated, tuple(_caveats(step, candidate))
    return Estimate(candidate, memory, timing, usable, bool(sketches), emulated, caveats, sampled)


def _caveats(step: TracedStep, candidate: Candidate) -> Iterator[str]:
    work = (work for node in step.lowered.graph.walk() for work in node.work)
    if uncosted := sorted({name for each in work for name in each.uncosted}):
        yield f"these have no cost rule, so times are too low: {', '.join(uncosted)}."
    if isinstance(step.program.config.objective, GRPOConfig):
        yield "sampling is timed by the bytes that it reads, for answers of the greatest length."
    if candidate.shape.expert > 1:
        yield "times are for even routing. The device with the busiest experts sets the real pace."


def rank(space: Space, candidates: Sequence[Candidate]) -> list[Estimate]:
    """Estimate the candidates, or some of very many, best first. That one gets its own trace."""
    offload.check(space.config)
    kinds = {(candidate.remat, candidate.accumulate > 1) for candidate in candidates}
    sketches = Sketches(space, candidates) if len(candidates) > len(kinds) + 1 else None
    found: list[Estimate] = []
    total = len(candidates) if len(candidates) <= EXHAUSTIVE_UP_TO else None
    with progress("candidates costed", total) as advance:

        def order(candidate: Candidate) -> tuple[bool, float]:
            found.append(estimate(space, candidate, sketches))
            advance()
            return found[-1].order

        least(candidates, order)
        return _best_first(space, found)


def confirm(space: Space, ranked: list[Estimate]) -> list[Estimate]:
    """Compile the best candidate for its true memory, and the next if it turns out not to fit."""
    for _ in range(_COMPILES):
        best, *others = ranked
        _, compiled = compile_step(space.configure(best.candidate))
        ranked = _best_first(space, [replace(best, compiled_bytes=peak_bytes(compiled)), *others])
        if ranked[0].compiled_bytes or not ranked[0].fits:
            break
    return ranked


def fewest_devices(space: Space) -> Candidate | None:
    """Return a candidate that fits on the fewest devices, or None. The mesh is free to change."""
    thrifty = replace(space, mesh=None, remat=space.remat or "full")
    # Whatever else is saved, a device holds its share of the weights: frozen ones take a byte,
    # and any other takes at least four with its gradient.
    weights = (1 if space.config.lora.rank else 4) * space.config.model.matrix_parameters
    usable = usable_bytes(space.config.hardware)
    by_count = [thrifty.candidates(n) for n in thrifty.device_counts() if weights / n <= usable]
    if not by_count:
        return None
    sketches = Sketches(thrifty, [candidate for some in by_count for candidate in some])

    def size(candidate: Candidate) -> tuple[bool, int]:
        step = sketches(candidate)
        memory = offload.applied(space.config, step, memory_of(step))[0]
        peak = sampling.applied(thrifty.configure(candidate), step, memory)[0].peak
        return peak > usable, peak

    for candidates in by_count:
        # More microbatches only ever need less memory, but one needs no sum of gradients.
        most = {(x.shape, x.rules): x.accumulate for x in candidates}  # They come in rising order.
        smallest = least([x for x in candidates if x.accumulate in (1, most[x[:2]])], size)
        if not size(smallest)[0] and estimate(thrifty, smallest).fits:
            return smallest
    return None


def remedies(space: Space, devices: int) -> Iterator[tuple[str, Space, Estimate]]:
    """Yield each override that would make the run fit, with its space and its best candidate."""
    for override in space.remedies:
        with contextlib.suppress(UsageError):  # Another setting, or the card's file, rules it out.
            own = space.with_override(override)
            if own != space and (best := rank(own, own.candidates(devices))[0]).fits:
                yield override, own, best


def _best_first(space: Space, estimates: list[Estimate]) -> list[Estimate]:
    """Sort the estimates, and trace the first exactly until that no longer changes who leads."""
    while (estimates := sorted(estimates, key=lambda x: x.order))[0].sketched:
        estimates[0] = estimate(space, estimates[0].candidate)
    return estimates
