"""Ranks the candidates, and finds how many devices a run needs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fp8train.config.lora import LoraConfig
from fp8train.config.memory import usable_bytes
from fp8train.costs.rates import Rates
from fp8train.errors import UsageError
from fp8train.optim.in_pieces import check_offload
from fp8train.parallel.memory import peak_bytes
from fp8train.precision.recipe import build_recipe
from fp8train.tools.plan.memory import Memory, memory_of
from fp8train.tools.plan.offload import offloaded
from fp8train.tools.plan.space import Candidate, Space
from fp8train.tools.plan.spare import with_spare
from fp8train.tools.plan.timing import Timing, timing_of
from fp8train.tools.plan.tracing import Sketches, Step, trace
from fp8train.tools.verify.report import compile_step

_COMPILES = 3  # the most that `confirm` tries
_RANK = 16  # of the adapters that `remedies` suggests


@dataclass(frozen=True)
class Estimate:
    """A candidate's predicted memory and step time."""

    candidate: Candidate
    memory: Memory
    timing: Timing
    room: float  # the bytes that a device has for the step
    sketched: bool
    emulated: bool
    caveats: tuple[str, ...]  # where the model is known to be wrong
    compiled_bytes: int | None = None

    @property
    def fits(self) -> bool:
        return (self.compiled_bytes or self.memory.peak) <= self.room

    @property
    def rank(self) -> tuple[bool, float]:
        """The sort key: those that fit, fastest first, and then the others, smallest first."""
        return not self.fits, self.timing.seconds if self.fits else self.memory.peak


def estimate(space: Space, candidate: Candidate, sketches: Sketches | None = None) -> Estimate:
    step: Step = sketches(candidate) if sketches else trace(space.configure(candidate))
    card = space.config.hardware
    rates, room = Rates(card), usable_bytes(card)
    memory, timing = memory_of(step), timing_of(step, rates)
    if space.config.optimizer.offload:
        memory, timing = offloaded(step, memory, timing, rates)
    memory, caveats = with_spare(step, memory, rates, room), tuple(_caveats(step, candidate))
    return Estimate(candidate, memory, timing, room, bool(sketches), step.emulated, caveats)


def _caveats(step: Step, candidate: Candidate) -> Iterator[str]:
    if step.uncosted:
        yield f"these have no cost rule, so times are too low: {', '.join(sorted(step.uncosted))}."
    if candidate.shape.expert > 1:
        yield "times are for even routing. The device with the busiest experts sets the real pace."
    if step.microscaled and candidate.shape.model > 1:
        yield (
            'XLA repeats MXFP8 and NVFP4 matmuls along the mesh axis "model", so this run will '
            "take more time and memory than planned. Check it with --compile, or hold the mesh at "
            f"mesh={candidate.devices}x1."
        )


def rank(space: Space, candidates: Sequence[Candidate]) -> list[Estimate]:
    """Estimate the candidates, and sort them best first. The best gets a trace of its own."""
    kinds = {(candidate.remat, candidate.accumulate > 1) for candidate in candidates}
    sketches = Sketches(space, candidates) if len(candidates) > len(kinds) + 1 else None
    return _settled(space, [estimate(space, candidate, sketches) for candidate in candidates])


def confirm(space: Space, ranked: list[Estimate]) -> list[Estimate]:
    """Compile the best candidate for its true memory, and the next if it turns out not to fit."""
    for _ in range(_COMPILES):
        best, *others = ranked
        if best.compiled_bytes:
            break
        _, compiled = compile_step(space.configure(best.candidate))
        best = replace(best, compiled_bytes=peak_bytes(compiled))
        ranked = _settled(space, [best, *others])
        if not ranked[0].fits:
            break
    return ranked


def fewest_devices(space: Space) -> Candidate | None:
    """Return a candidate that fits on the fewest devices, or None. The mesh is free to change."""
    thrifty = replace(space, mesh=None, remat=space.remat or "full")
    by_count = [thrifty.candidates(devices) for devices in thrifty.device_counts()]
    sketches = Sketches(thrifty, [candidate for some in by_count for candidate in some])
    room = usable_bytes(space.config.hardware)
    for candidates in by_count:
        # More microbatches only ever need less memory, but one needs no sum of gradients.
        lean = [
            x for x in candidates if space.accumulate or x.accumulate == 1 or _most(x, candidates)
        ]
        peaks = {candidate: _peak(thrifty, sketches(candidate)) for candidate in lean}
        smallest = min(peaks, key=peaks.__getitem__)
        if peaks[smallest] <= room and estimate(thrifty, smallest).fits:
            return smallest
    return None


def remedies(space: Space, devices: int) -> Iterator[tuple[str, Space, Estimate]]:
    """The overrides with which the run would fit on these devices, each with its best candidate."""
    config = space.config
    if config.lora.rank:
        return
    changes: dict[str, dict[str, Any]] = {f"lora.rank={_RANK}": {"lora": LoraConfig(_RANK)}}
    if not config.optimizer.offload:  # It comes first, since it trains the same model.
        moving = {"optimizer": replace(config.optimizer, offload=True)}
        changes = {"optimizer.offload=true": moving} | changes
    for override, values in changes.items():
        with contextlib.suppress(UsageError):  # Another setting, or the card's file, rules it out.
            own = replace(space, config=replace(config, **values))
            config.hardware.check_plannable(offload=own.config.optimizer.offload)
            check_offload(own.config.optimizer, build_recipe(config.precision))
            if (best := rank(own, own.candidates(devices))[0]).fits:
                yield override, own, best


def _peak(space: Space, step: Step) -> int:
    memory = memory_of(step)
    if space.config.optimizer.offload:
        memory, _ = offloaded(step, memory, Timing(), Rates(space.config.hardware))
    return memory.peak


def _most(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    alike = (x for x in others if (x.shape, x.rules) == (candidate.shape, candidate.rules))
    return candidate.accumulate == max(x.accumulate for x in alike)


def _settled(space: Space, estimates: list[Estimate]) -> list[Estimate]:
    while (estimates := sorted(estimates, key=lambda x: x.rank))[0].sketched:
        estimates[0] = estimate(space, estimates[0].candidate)
    return estimates
