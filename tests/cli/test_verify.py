import json
from pathlib import Path

import pytest

from fp8train.kernels.lowering import Lowering
from fp8train.tools.verify.report import read_program
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training.step import Program
from tests.helpers import SMALL, small_config

pytestmark = pytest.mark.usefixtures("cuda_extra")

# Inputs times outputs, for each of Llama 3 8B's projections.
SIZES = {
    "attention.qkv": 4096 * 6144,
    "attention.out": 4096 * 4096,
    "mlp.gate_up": 4096 * 28672,
    "mlp.down": 14336 * 4096,
}


@pytest.mark.parametrize(
    "kernels", ["xla", pytest.param("auto", marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_llama_8b_reaches_the_tensor_cores_of_an_h100(cli, kernels):
    settings = ["model=llama_8b", "mesh=4x2", f"kernels={kernels}", "unroll=false"]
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
    assert ("mosaic_gpu" in Path("step.hlo").read_text()) == (kernels == "auto")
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
    settings = [*SMALL, "mesh={replica:2,data:2,model:2}", "kernels=xla", "diagnostics.every=0"]
    outcome = cli("verify", *settings, "--json")
    assert outcome.code == 0, outcome.err
    collectives = json.loads(outcome.out)["collectives"]
    weights = [c["bytes_over"] for c in collectives if c["carries"] == "block weights"]
    assert weights and all(over.keys() == {"data"} for over in weights)
    across = {c["op"] for c in collectives if any("replica" in axes for axes in c["bytes_over"])}
    assert across == {"all-reduce"}


@pytest.mark.slow
def test_an_a100_fails_with_the_reason_and_too_little_memory_is_a_warning(cli, step_alone):
    outcome = cli("verify", *SMALL, "hardware=a100", "hardware.memory_bytes=1e5")
    assert outcome.code == 1
    assert "has no FP8 units" in outcome.err
    assert outcome.err.count("note: the Pallas kernels are tuned for") == 1
    assert "FP8 share of matmul FLOPs: 0.0%" in outcome.out
    assert "note: the step does not fit" in outcome.err
    assert (
        "kernels=pallas cannot run on NVIDIA A100"
        in cli("verify", "hardware=a100", "kernels=pallas").err
    )


@pytest.mark.slow
def test_a_run_that_does_not_fit_the_users_share_still_exits_0(cli, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    settings = [*SMALL, "precision=bf16", "kernels=xla", "hardware.memory_bytes=1e6", "--json"]
    outcome = cli("verify", *settings)
    report = json.loads(outcome.out)
    assert (outcome.code, report["fits"], report["usable_bytes"]) == (0, False, 500_000)
    planned = json.loads(cli("plan", *settings, "accumulate=1", "model.remat=none").out)
    assert planned["usable_bytes"] == 500_000


@pytest.mark.slow
def test_widths_that_are_no_multiple_of_16_still_run_in_fp8(cli, step_alone):
    odd = [
        "model.width=100",
        "model.mlp_width=250",
        "model.remat=full",
        "accumulate=2",
        "seq_len=600",
    ]
    outcome = cli("verify", *SMALL, *odd, "--json")
    assert outcome.code == 0
    assert "other" not in {m["site"] for m in json.loads(outcome.out)["matmuls"]}
    assert "recompute" in {
        m["pass"] for m in json.loads(outcome.out)["matmuls"] if "reason" not in m
    }


@pytest.mark.slow
def test_it_reads_the_compile_and_does_not_trust_the_recipe(monkeypatch):
    config = small_config("kernels=xla")
    mesh = compile_only_mesh(config.hardware, (1, 1))
    honest = Program(config, mesh)
    monkeypatch.setattr(Lowering, "for_device", lambda device: Lowering.BFLOAT16)
    report = read_program(honest, Program(config, mesh).lower_step().compile().as_text())
    assert len(report["failures"]) == 12
    assert "XLA widened" in report["failures"][0]["reason"]


@pytest.mark.slow
def test_scalify_reaches_fp8_gemms_with_fewer_reductions(cli):
    outcome = cli("verify", *SMALL, "model.layers=40", "precision=scalify", "--json")
    assert outcome.code == 0
    scalify = json.loads(outcome.out)
    assert sum("reason" not in matmul for matmul in scalify["matmuls"]) == 12
    assert 0 < scalify["scale_reductions"] < 40 * 12  # Delayed scaling has 12 amaxes a layer.
