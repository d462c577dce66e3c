import json
from pathlib import Path

import pytest

from fp8train.kernels.lowering import Lowering
from fp8train.tools.verify.report import read_program
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training.build import build_program
from tests.helpers import SMALL, small_config

pytestmark = pytest.mark.usefixtures("cuda_extra")

# Inputs times outputs, for each of Llama 3 8B's projections.
SIZES = {
    "attention.qkv": 4096 * 6144,
    "attention.out": 4096 * 4096,
    "mlp.gate_up": 4096 * 28672,
    "mlp.down": 14336 * 4096,
}


@pytest.mark.slow
def test_llama_8b_reaches_the_tensor_cores_of_an_h100(cli):
    settings = ["model=llama_8b", "mesh=4x2", "kernels=xla", "unroll=false"]
    outcome = cli("verify", *settings, "--json", "--hlo", "step.hlo")
    assert outcome.code == 0
    report = json.loads(outcome.out)
    in_fp8 = {(m["site"], m["pass"]): m for m in report["matmuls"] if "reason" not in m}
    assert {key: matmul["flops"] for key, matmul in in_fp8.items()} == {
        (site, phase): 2 * size * 32 * 16 * 128
        for site, size in SIZES.items()
        for phase in ("forward", "input_grad", "weight_grad")
    }
    assert all(("e5m2" in m["dtype"]) == (m["pass"] != "forward") for m in in_fp8.values())
    assert Path("step.hlo").read_text().count('"__cublas$lt$matmul$f8"') == 12
    assert "mosaic_gpu" not in Path("step.hlo").read_text()
    wide = 3 * 2 * 4096 * 128256  # a token's FLOPs in the head
    narrow = 3 * 2 * 32 * sum(SIZES.values())
    assert report["fp8_flops_share"] == pytest.approx(narrow / (narrow + wide), abs=0.01)

    # Each device gathers its half of each weight, at one byte an element, once for each pass.
    weights = [c for c in report["collectives"] if c["carries"] == "block weights"]
    assert [(c["dtype"], c["bytes"]) for c in weights] == [("f8e4m3fn", 32 * sum(SIZES.values()))]
    state = 12 * 8_030_261_248 / 8
    assert state < report["step_peak_bytes"] <= report["peak_bytes"] < 2 * state
    assert report["peak_bytes"] == max(report["peaks"].values())
    assert report["peaks"].keys() == {"step", "start", "calibration", "diagnostics", "evaluation"}
    assert report["fits"] and report["usable_bytes"] == int(0.9 * report["memory_bytes"])


@pytest.mark.slow
def test_no_weight_is_gathered_across_replicas(cli, step_alone):
    settings = [*SMALL, "mesh={replica:2,data:2,model:2}", "kernels=xla", "unroll=false"]
    outcome = cli("verify", *settings, "--json")
    assert outcome.code == 0, outcome.err
    collectives = json.loads(outcome.out)["collectives"]
    weights = [c["bytes_over"] for c in collectives if c["carries"] == "block weights"]
    assert weights and all(over.keys() == {"data"} for over in weights)
    across = {c["op"] for c in collectives if any("replica" in axes for axes in c["bytes_over"])}
    assert across == {"all-reduce"}


@pytest.mark.slow
def test_an_a100_fails_with_the_reason(cli, step_alone):
    outcome = cli("verify", *SMALL, "model.layers=1", "hardware=a100")
    assert outcome.code == 1
    assert "has no FP8 units" in outcome.err
    assert outcome.err.count("note: the Pallas kernels are tuned for") == 1
    assert "FP8 share of matmul FLOPs: 0.0%" in outcome.out
    refusal = cli("verify", "hardware=a100", "kernels=pallas").err
    assert "kernels=pallas cannot run on NVIDIA A100" in refusal


@pytest.mark.slow
def test_plan_confirms_its_memory_by_the_same_compile_and_takes_the_same_share(
    cli, monkeypatch, step_alone
):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    held = "precision=bf16 kernels=xla mesh=2x1 rules=fsdp model.remat=none accumulate=1 --json"
    planned = json.loads(cli("plan", *SMALL, *held.split(), "--compile").out)
    verified = json.loads(cli("verify", *SMALL, *held.split()).out)
    assert planned["candidates"][0]["compiled_peak_bytes"] == verified["step_peak_bytes"]
    assert planned["usable_bytes"] == verified["usable_bytes"] == verified["memory_bytes"] // 2


@pytest.mark.slow
def test_our_kernels_on_a_mesh_and_on_widths_that_are_no_multiple_of_16(cli, step_alone):
    odd = "model.width=100 model.mlp_width=250 model.remat=full accumulate=2 seq_len=600"
    outcome = cli("verify", *SMALL, *odd.split(), "mesh=2x2", "unroll=false", "--json")
    assert outcome.code == 0
    report = json.loads(outcome.out)
    assert report["machine_code"] and "fallback" not in report["kernels"]
    assert "other" not in {m["site"] for m in report["matmuls"]}
    assert "recompute" in {m["pass"] for m in report["matmuls"] if "reason" not in m}


@pytest.mark.slow
def test_it_reads_the_compile_and_does_not_trust_the_recipe(monkeypatch):
    config = small_config("kernels=xla", "model.layers=1")
    mesh = compile_only_mesh(config.hardware, (1, 1))
    honest = build_program(config, mesh)
    monkeypatch.setattr(Lowering, "for_device", lambda device: Lowering.BFLOAT16)
    report = read_program(honest, build_program(config, mesh).lower_step().compile().as_text())
    assert len(report["failures"]) == 12
    assert "XLA widened" in report["failures"][0]["reason"]


@pytest.mark.slow
def test_scalify_reaches_fp8_gemms_with_fewer_reductions(cli):
    settings = ["model.layers=40", "precision=scalify", "diagnostics.every=0"]
    outcome = cli("verify", *SMALL, *settings, "--json")
    assert outcome.code == 0
    scalify = json.loads(outcome.out)
    assert sum("reason" not in matmul for matmul in scalify["matmuls"]) == 12
    assert 0 < scalify["scale_reductions"] < 40 * 12  # Delayed scaling has 12 amaxes a layer.
    assert "statistics" in scalify["peaks"]
