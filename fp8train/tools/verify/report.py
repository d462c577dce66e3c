"""Compiles the real step for a GPU, and says what runs in FP8."""

import collections
import logging
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from fp8train.config.memory import usable_bytes
from fp8train.config.schema import Config
from fp8train.costs.rates import Rates
from fp8train.errors import UsageError
from fp8train.numerics import hadamard
from fp8train.numerics.observation import STATISTICS_SCOPE
from fp8train.parallel.devices import compute_capability
from fp8train.parallel.memory import peak_bytes
from fp8train.precision import microscaling
from fp8train.precision.experts.exchange import TOKENS
from fp8train.precision.experts.rounds import ADAPTERS, RECOMPUTED
from fp8train.precision.matmul import FORWARD, FP8_SCOPE, INPUT_GRAD, PASSES, TILED_SCOPE
from fp8train.precision.microscaling import microscaled_formats
from fp8train.precision.recipe import Role, build_recipe
from fp8train.tools.verify.footprint import beside_the_step
from fp8train.tools.verify.groups import axes_spanned
from fp8train.tools.verify.hlo import Instruction, entry_of, walk
from fp8train.tools.verify.machine_code import MachineCode
from fp8train.tools.verify.schedule import predict, unpredictable
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.tools.verify.traffic import moved_bytes
from fp8train.training import describe
from fp8train.training.inputs import without_data
from fp8train.training.step import Program

log = logging.getLogger(__name__)

T = TypeVar("T")

_FP8_GEMMS = ("__cublas$lt$matmul$f8", microscaling.TARGET)
_OTHER_SITES = (
    *("attention.scores", "attention.values", "attention.flash", "attention"),
    *("mlp.router", "mlp.experts", "mlp"),
    *("head", "embedding", "accumulation", "optimizer", "weight_casts"),
)
_ROUNDED = "XLA rounded its scale to bfloat16, which biases every result. Use kernels=xla"
_KEPT_WIDE = "the recipe keeps it wide"


@dataclass(frozen=True)
class Verification:
    """The compiled step, and what was read from it."""

    hlo: str
    report: dict[str, Any]
    """The JSON document. `failures` lists the matmuls that are not as the recipe promises."""


def verify(config: Config) -> Verification:
    """Compile every program of a run for `config.hardware`, and report on them."""
    build_recipe(config.precision)
    usable = usable_bytes(config.hardware)
    program, (compiled, others) = _compile(without_data(config), _whole_run)
    hlo, peaks = compiled.as_text() or "", {"step": peak_bytes(compiled)} | others
    memory = {"peak_bytes": max(peaks.values()), "step_peak_bytes": peaks["step"], "peaks": peaks}
    memory |= {"usable_bytes": usable, "fits": max(peaks.values()) <= usable}
    entry = entry_of(hlo)
    return Verification(hlo, _read(program, entry) | memory | speed_of(program, compiled, entry))


def speed_of(
    program: Program, compiled: jax.stages.Compiled, entry: list[Instruction]
) -> dict[str, Any]:
    """The report on our kernels' machine code, and on the schedule if that can be timed."""
    config, found = program.config, list(walk(entry))
    code = MachineCode.of(compiled, found)
    report: dict[str, Any] = {"machine_code": code.report(found)}
    why = unpredictable(entry)
    try:
        config.hardware.check_plannable(offload=config.optimizer.offload)
    except UsageError as error:
        why = str(error)
    if why:
        log.warning(f"the step's time is left out: {why}")
    elif code.covers(found):
        tokens, mesh = config.batch_size * config.seq_len, program.layout.mesh.shape
        report["schedule"] = predict(entry, code, Rates(config.hardware), mesh, tokens)
    return report


def compile_step(config: Config) -> tuple[Program, jax.stages.Compiled]:
    return _compile(config, lambda program: program.lower_step().compile())


def _whole_run(program: Program) -> tuple[jax.stages.Compiled, dict[str, int]]:
    with ThreadPoolExecutor(1, "compile") as thread:
        step = thread.submit(program.lower_step().compile)
        others = beside_the_step(program)
    return step.result(), others


def _compile(config: Config, compiling: Callable[[Program], T]) -> tuple[Program, T]:
    """Compile for the config's hardware. Kernels are tried one by one only if the whole fails."""
    mesh = compile_only_mesh(config.hardware, config.mesh_shape)
    program = Program(config, mesh, hasty=True)
    try:
        return program, compiling(program)
    except Exception:  # Pallas, Mosaic and XLA raise all kinds.
        checked = Program(config, mesh)
        if checked.backend == program.backend:
            raise
    return checked, compiling(checked)


def read_program(program: Program, hlo: str) -> dict[str, Any]:
    """The report on `hlo`, held against what `program`'s recipe promises."""
    return _read(program, entry_of(hlo))


def _read(program: Program, entry: list[Instruction]) -> dict[str, Any]:
    found = list(walk(entry))
    layers = {name.removeprefix("layers."): x for name, x in program.matmuls().items()}
    promised = [site for site, stack in layers.items() if any(x.narrow for x in stack)]
    promised += ["head"] * program.recipe.fp8_head
    traffic = _traffic(list(layers), [x for x in found if not x.is_matmul])
    matmuls = _matmuls(program, list(layers), promised, [x for x in found if x.is_matmul])
    rounded = {_place(x.scope, list(layers)) for x in found if _rounds_a_scale(x)}
    biased = [m | {"reason": _ROUNDED} for m in matmuls if (m["site"], m["pass"]) in rounded]
    in_fp8 = sum(matmul["flops"] for matmul in matmuls if "reason" not in matmul)
    return {
        "hardware": program.config.hardware.name,
        "mesh": str(program.layout),
        "devices": program.layout.mesh.size,
        "kernels": describe.kernels(program),
        "matmuls": matmuls,
        "fp8_flops_share": in_fp8 / max(sum(matmul["flops"] for matmul in matmuls), 1),
        "failures": [m for m in matmuls if m.get("reason", _KEPT_WIDE) != _KEPT_WIDE] + biased,
        "collectives": _collectives([x for x in found if x.collective], program.layout.mesh.shape),
        "traffic_bytes": sum(kernel["bytes"] for kernel in traffic),
        "traffic": traffic,
        "scale_reductions": sum(x.runs for x in found if _ends_a_statistic(x)),
        "memory_bytes": int(program.config.hardware.memory_bytes),
    }


def _matmuls(
    program: Program, sites: list[str], promised: list[str], found: list[Instruction]
) -> list[dict[str, Any]]:
    flops: dict[tuple[str, str, str, str], int] = collections.Counter()
    for matmul in found:
        site, phase = _place(matmul.scope, sites)
        dtype = " x ".join(dict.fromkeys(operand.dtype for operand in matmul.operands[:2]))
        reason = "" if _on_fp8_units(matmul) else _why_wide(program, matmul.scope)
        if matmul.runs or reason not in ("", _KEPT_WIDE):  # A later round is listed if it fails.
            flops[site, phase, dtype, reason] += matmul.flops * program.layout.mesh.size
    # XLA turns a degenerate dot into a multiply and a sum. That is no FP8 GEMM either.
    seen = {key[:2] for key in flops} | {(s, INPUT_GRAD) for s in program.task.first_sites}
    passes: tuple[str, ...] = PASSES
    if program.config.lora.rank:  # No gradient goes back past the first adapter.
        passes = PASSES[: 1 + (program.config.model.layers > 1)]
    for key in (
        (site, phase) for site in promised for phase in passes if (site, phase) not in seen
    ):
        flops[*key, "none", "XLA emitted no GEMM for it: an axis has size 1"] = 0
    phases = [FORWARD, "recompute", *PASSES[1:], "backward"]
    order = sorted(flops, key=lambda key: (key[0] not in sites, key[0], phases.index(key[1])))
    return [
        {"site": site, "pass": phase, "dtype": dtype, "flops": flops[site, phase, dtype, reason]}
        | ({"reason": reason} if reason else {})
        for site, phase, dtype, reason in order
    ]


def _on_fp8_units(matmul: Instruction) -> bool:
    narrow = all(operand.dtype.startswith("f8") for operand in matmul.operands[:2])
    return matmul.target in _FP8_GEMMS or (matmul.is_own_gemm and narrow)


def _traffic(sites: list[str], found: list[Instruction]) -> list[dict[str, Any]]:
    """The kernels of each kind, site and pass, from those that move the most."""
    totals: dict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    for kernel in found:
        if moved := moved_bytes(kernel):
            site, phase = _place(kernel.scope, sites)
            phase = phase if "jvp" in kernel.scope else "outside"
            total = totals[site, phase, kernel.kernel]
            total[0] += kernel.runs
            total[1] += moved
    return [
        {"site": site, "pass": phase, "kernel": name, "count": count, "bytes": size}
        for (site, phase, name), (count, size) in sorted(totals.items(), key=lambda x: -x[1][1])
    ]


def _place(scope: str, sites: list[str]) -> tuple[str, str]:
    """A kernel's site and pass, from a scope such as "transpose(jvp())/mlp/down/input_grad"."""
    path = ".".join(re.findall(r"\w+", scope))
    known = (ADAPTERS, hadamard.SCOPE, *sites, *_OTHER_SITES)
    # Loops and remat may stand between the parts of a site's name.
    patterns = {site: r"\." + site.replace(".", r"\.(\w+\.)*") + r"\." for site in known}
    site = next((site for site in known if re.search(patterns[site], path)), "other")
    if phase := next((phase for phase in PASSES[1:] if f".{phase}." in path), None):
        return site, phase
    if RECOMPUTED in path:
        return site, "recompute"
    return site, "backward" if ".transpose.jvp" in path else FORWARD


def _why_wide(program: Program, scope: str) -> str:
    hardware = program.config.hardware
    if FP8_SCOPE not in scope:
        return _KEPT_WIDE
    if not program.native:
        return (
            f"{hardware.name} has no FP8 units (compute capability "
            f"{hardware.compute_capability}; FP8 needs 8.9)"
        )
    if (
        TILED_SCOPE in scope
        and microscaled_formats(program.recipe)
        and compute_capability(program.device) >= (10, 0)
    ):
        return f"emulated: under jax {jax.__version__}, XLA widens this block-scaled dot"
    if TILED_SCOPE in scope:
        return f"emulated on {hardware.name}, where no FP8 GEMM takes these tiles' scales"
    return "XLA widened its operands, and chose no FP8 GEMM"


def _rounds_a_scale(op: Instruction) -> bool:
    return op.widens_a_scalar and FP8_SCOPE in op.scope


def _ends_a_statistic(op: Instruction) -> bool:
    """Whether it is the last stage of a reduction for the scales: the one that gives a scalar."""
    return op.opcode == "reduce" and STATISTICS_SCOPE in op.scope and not op.results[0].shape


def _collectives(found: list[Instruction], mesh: Mapping[str, int]) -> list[dict[str, Any]]:
    """The collectives by kind, content and type. "bytes_over" splits their bytes by mesh axes."""
    totals: dict[tuple[str, ...], dict[str, Any]] = {}
    for op in found:
        roles = [r.name.lower() + "s" for r in Role if f"gather_{r.name.lower()}" in op.scope]
        owner = "head" if re.search(r"\bhead\b", op.scope) else "block"
        carries = f"{owner} {' and '.join(roles)}" if roles else "other"
        carries = "routed tokens" if TOKENS in op.scope else carries
        over = "+".join(axes_spanned(op.attributes, mesh))
        for array in op.payload:
            key = {"op": str(op.collective), "carries": carries, "dtype": array.dtype}
            blank: dict[str, Any] = key | {
                "count": 0,
                "bytes": 0,
                "bytes_over": collections.Counter(),
            }
            total = totals.setdefault(tuple(key.values()), blank)
            total["count"] += op.runs
            total["bytes"] += op.runs * array.bytes
            total["bytes_over"][over] += op.runs * array.bytes
    return [totals[key] for key in sorted(totals)]
