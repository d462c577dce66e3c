"""`plan`, as a function that returns its JSON document."""

import shlex
from dataclasses import asdict
from typing import Any

from fp8train.config.compose import shipped
from fp8train.config.memory import users_share
from fp8train.errors import warn
from fp8train.precision.recipe import build_recipe
from fp8train.tools.plan.request import PlanRequest
from fp8train.tools.plan.search import Estimate, confirm, estimate, fewest_devices, rank, remedies
from fp8train.tools.plan.space import Candidate, Space
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training.abstract import AbstractProgram, model_flops
from fp8train.training.describe import parameter_count

_MARGIN = 1.2  # XLA's peak has been up to 1.16 times the planned one.


def plan(
    request: PlanRequest, *, price: float | None = None, compiling: bool = False
) -> dict[str, Any]:
    """Rank the candidates, and return what `plan --json` prints.

    `price` is that of a GPU-hour. With `compiling`, a compile confirms the best one's memory.
    """
    space, config = request.space, request.space.config
    card = config.hardware
    if compiling:
        compile_only_mesh(card)  # A missing extra is reported before the search.
    possible = space.require_candidates(request.devices)
    ranked = rank(space, possible)
    ranked = confirm(space, ranked) if compiling else ranked
    best, useful = ranked[0], model_flops(config)
    for caveat in best.caveats:
        warn(caveat)
    report = {
        "hardware": card.name,
        "devices": request.devices,
        "memory_bytes": int(card.memory_bytes),
        "usable_bytes": int(best.usable_bytes),
        "efficiency": asdict(card.efficiency),  # type: ignore[arg-type]
        "times": "predicted",
        "parameters": parameter_count(AbstractProgram.on_one_device(config)),
        "model_flops": useful,
        "possible_candidates": len(possible),
        "candidates": [_candidate(space, found, useful) for found in ranked],
    }
    if not best.fits:
        enough = fewest_devices(space)
        return report | {
            "fewest_devices": enough and {"devices": enough.devices, **enough.settings()},
            "remedies": [
                {"override": override, **_candidate(own, found, model_flops(own.config))}
                for override, own, found in remedies(space, request.devices)
            ],
        }
    if (best.compiled_bytes or best.memory.peak * _MARGIN) > best.usable_bytes:
        warn(
            "the best candidate comes near the limit of the card's memory. Check it with --compile."
        )
    steps = None if config.epochs else config.steps
    seconds = steps and steps * best.seconds
    parts = sorted(best.timing.parts.items(), key=lambda item: -item[1].seconds)
    return report | {
        "command": _command(request, best.candidate),
        "environment": users_share(),
        "parts": [{"region": region, "kind": kind, **vars(x)} for (region, kind), x in parts],
        "waiting_seconds": best.timing.waiting,
        "fp8": _fp8_against_bf16(space, best),
        "steps": steps,
        "run_seconds": seconds,
        "run_cost": seconds / 3600 * request.devices * price if seconds and price else None,
    }


def _candidate(space: Space, found: Estimate, useful: float) -> dict[str, Any]:
    config, timing, devices = space.config, found.timing, found.candidate.devices
    assert config.hardware.bf16_tflops
    compiled = {"compiled_peak_bytes": found.compiled_bytes} if found.compiled_bytes else {}
    return {
        **found.candidate.settings(),
        "fits": found.fits,
        "peak_bytes": found.memory.peak,
        **compiled,
        "memory": found.memory._asdict(),
        "flops": round(devices * sum(part.flops for part in timing.parts.values())),
        "step_seconds": found.seconds,
        "tokens_per_second": config.batch_size * config.seq_len / found.seconds,
        "peak_share": useful / found.seconds / (devices * config.hardware.bf16_tflops * 1e12),
        "bound": timing.bound,
        "busy_seconds": timing.busy,
        "collective_bytes": {kind: round(size) for kind, size in timing.collective_bytes.items()},
        "traffic_bytes": round(timing.traffic_bytes),
        "host_bytes": round(timing.host_bytes),
        "host_seconds": timing.host_seconds,
        "sampling_seconds": found.sampling_seconds,
        "sketched": found.sketched,
    }


def _fp8_against_bf16(space: Space, best: Estimate) -> dict[str, Any]:
    """Compare FP8 with bf16 on the best candidate. For a wide config, `fp8` stands in."""

    def under(name: str) -> Estimate:
        recipe = shipped("precision")[name]
        same = recipe == space.config.precision
        return best if same else estimate(space.with_precision(recipe), best.candidate)

    recipe = build_recipe(space.config.precision)
    fp8 = best if any(own.fp8 for own in recipe.with_rules) else under("fp8")
    bf16 = under("bf16")
    return {
        "gain": bf16.seconds / fp8.seconds,
        "native": not fp8.emulated,
        "fp8_step_seconds": fp8.seconds,
        "bf16_step_seconds": bf16.seconds,
        "fp8_fits": fp8.fits,
        "bf16_fits": bf16.fits,
    }


def _command(request: PlanRequest, candidate: Candidate) -> str:
    chosen = [f"mesh={candidate.shape}", f"rules={candidate.rules}"]
    chosen += [f"model.remat={candidate.remat}"] * request.space.remats
    chosen += [f"accumulate={candidate.accumulate}"]
    return shlex.join(["fp8train", "train", *request.arguments, *chosen])
