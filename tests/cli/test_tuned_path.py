"""The tuned path, as it compiles for an H100."""

import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from fp8train.kernels import gemm, swiglu
from fp8train.tools.plan.kernels import INSTRUCTIONS
from fp8train.tools.verify.hlo import instructions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_extra")]

NARROW = ["model.width=256", "model.heads=2", "model.mlp_width=512"]


def verified(cli, *settings):
    outcome = cli("verify", *settings, "--json", "--hlo", "step.hlo")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def check_machine_code(report):
    """Nothing spills, and `plan` knows how many instructions each name's busiest kernel takes."""
    assert {kernel["spill_bytes"] for kernel in report["machine_code"]} == {0}
    busiest = {kernel["name"]: kernel for kernel in reversed(report["machine_code"])}
    known = busiest.keys() & INSTRUCTIONS
    assert len(known) >= 5
    for name in known:
        each = busiest[name]["instructions_per_element"]
        assert each == pytest.approx(INSTRUCTIONS[name], rel=0.15), name


def test_the_shipped_llama_8b_and_what_plan_says_of_it(cli, step_alone):
    report = verified(cli, "experiment=llama_8b_8k")
    assert report["kernels"].startswith("Pallas") and "fallback" not in report["kernels"]
    assert report["traffic_bytes"] == sum(x["bytes"] for x in report["traffic"]) <= 3.0e12
    assert report["peak_bytes"] <= 56 * 2**30
    # SwiGLU's gradient reads three halves in 16 bits, and writes two in 8, both ways.
    largest = report["traffic"][0]
    assert (largest["site"], largest["pass"], largest["count"]) == ("mlp.gate_up", "backward", 512)
    assert largest["bytes"] == pytest.approx(512 * 8192 * 14336 * (3 * 2 + 2 * 2), rel=1e-3)
    gathers = [x for x in report["collectives"] if x["op"] == "all-gather"]
    assert not [x for x in gathers if x["dtype"] == "f32"]

    order = "".join(
        "M" if x.is_matmul else {"all-gather-start": "(", "all-gather-done": ")"}.get(x.opcode, "")
        for x in instructions(Path("step.hlo").read_text())
    )
    assert len(re.findall(r"\(M+\)", order)) >= 0.9 * order.count("(") > 32

    planned = json.loads(cli("plan", "experiment=llama_8b_8k", "--json").out)["candidates"][0]
    assert planned["traffic_bytes"] == pytest.approx(report["traffic_bytes"], rel=0.1)
    assert planned["peak_bytes"] == pytest.approx(report["step_peak_bytes"], rel=0.1)
    schedule = report["schedule"]
    assert schedule["tokens_per_second"] >= 8 * 16_000 and schedule["bare_collective_share"] < 0.05
    assert planned["step_seconds"] == pytest.approx(schedule["step_seconds"], rel=0.05)
    check_machine_code(report)


def test_no_form_of_attention_holds_a_mask_of_the_whole_length(cli, step_alone):
    """One of this length, for one head, would take 1 GiB."""

    def compiled(*settings):
        long = "model.layers=1 precision=bf16 batch_size=1 seq_len=32768 unroll=false"
        report = verified(cli, *NARROW, *long.split(), *settings)
        return report["step_peak_bytes"], report["kernels"].partition("attention in ")[2]

    plain, form = compiled("model.head_dim=256", "model.heads=1", "kernels=xla")
    assert form == "cuDNN" and plain < 2**30
    peak, form = compiled(
        "data.pack=true", "model.sliding_window=4096", "model.attention_sinks=true"
    )
    assert form == "Pallas" and peak < 1.05 * plain
    peak, form = compiled("model.head_dim=256", "model.heads=1", "kernels=xla", "data.pack=true")
    assert form == "cuDNN, masked in blocks" and peak < plain + 2**30


def test_current_scaling_has_kernels_and_both_savings_reach_the_compile(cli, step_alone):
    savings = ["precision.fp8_head=true", "precision.bf16_reduction=true"]
    settings = ["model.layers=2", "precision=fp8_current", "mesh=8x1", "unroll=false"]
    report = verified(cli, *NARROW, *settings, *savings)
    for ending in ("_amax", "_both_ways"):
        own = (x for x in report["traffic"] if x["kernel"].endswith(ending))
        assert len({(x["site"], x["pass"]) for x in own}) == 8
    assert ["reason" in x for x in report["matmuls"] if x["site"] == "head"] == [False] * 3
    summed = {x["dtype"]: x["bytes"] for x in report["collectives"] if x["op"] == "reduce-scatter"}
    matrices = 2 * (4 * 256 * 256 + 3 * 256 * 512) + 256 * 256
    assert summed == {"bf16": 2 * matrices, "f32": 4 * 256 * 256}  # The embedding's stays wide.


def test_a_kernel_that_does_not_compile_gives_way_and_a_rounded_scale_is_a_failure(
    cli, monkeypatch, step_alone
):
    def rounding(a, b, *inverses, **options):
        rounded = jax.lax.optimization_barrier([x.astype("bfloat16") for x in inverses])
        return scaled(a, b, *rounded, **options)

    scaled = gemm.SCALED.fast
    monkeypatch.setattr(gemm, "SCALED", replace(gemm.SCALED, fast=rounding))
    monkeypatch.setattr(swiglu, "CAST", replace(swiglu.CAST, fast=lambda *_, **__: 1 / 0))
    outcome = cli("verify", "model.layers=1", "model.width=64", "seq_len=16", "batch_size=1")
    assert outcome.err.count("note: SwiGLU + cast does not compile") == 1
    assert "fallback for SwiGLU + cast" in outcome.out
    assert outcome.code == 1
    assert "12 matmuls" in outcome.err and "rounded its scale to bfloat16" in outcome.err
