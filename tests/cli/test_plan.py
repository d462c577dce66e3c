import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from fp8train.config.compose import CONFIG_DIR
from fp8train.runs.settings import load_config
from fp8train.tools.plan import chart
from tests.helpers import SMALL

LLAMA = ["model=llama_8b", "precision=bf16", "kernels=xla", "seq_len=8192"]
PINNED = ["mesh=8x1", "rules=fsdp", "model.remat=dots", "accumulate=2"]
H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.slow
def test_a_search_needs_no_cuda_and_its_command_is_the_best_candidate(tmp_path):
    script = """
import sys
hidden = ["jax_cuda13_plugin", "jax_plugins", "jax.experimental.pallas.mosaic_gpu"]
sys.modules.update(dict.fromkeys(hidden))
from fp8train.cli.main import main
main(sys.argv[1:])
"""
    settings = ["model=llama_8b", "seq_len=8192", "steps=7200", "run_dir=my $run", "kernels=pallas"]
    own = ["devices=8", "price=2.5", "model.remat=dots", "--json", f"--roofline={tmp_path}/a.svg"]
    done = subprocess.run(
        [sys.executable, "-c", script, "plan", *settings, *own], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    best, *others = report["candidates"]
    fitting = [x["step_seconds"] for x in report["candidates"] if x["fits"]]
    assert fitting == sorted(fitting) and not others[-1]["fits"] and not best["sketched"]
    for x in report["candidates"]:
        assert x["peak_bytes"] == sum(x["memory"].values())
        assert x["fits"] == (x["peak_bytes"] <= report["usable_bytes"])
        assert 1 < x["flops"] / report["model_flops"] < 1.2
    assert best["bound"] == "compute"
    assert 1.2 < report["fp8"]["gain"] < 2
    assert report["run_cost"] == pytest.approx(2 * best["step_seconds"] * 8 * 2.5)
    assert "FP8 peak" in (tmp_path / "a.svg").read_text()
    assert set(chart._COLOURS) - {x["kind"] for x in report["parts"]} == {"FP4 matmul"}

    config = load_config(shlex.split(report["command"])[2:])
    assert (config.mesh, config.accumulate) == (best["mesh"], best["accumulate"])
    assert (config.model.remat, config.run_dir) == ("dots", "my $run")


def test_the_page_for_a_card_with_slow_links_and_no_fp8(cli):
    card = ["hardware=a100", "hardware.link_bytes_per_second=1e9"]
    uneven = ["model.layers=2", "model.width=4100", "model.head_dim=128"]
    outcome = cli("plan", *LLAMA, *uneven, *card, *PINNED)
    assert outcome.code == 0, outcome.err
    assert outcome.out.startswith("Predicted for 8 x NVIDIA A100")
    assert outcome.err.count('the "hidden" axis, of size 4100, does not split') == 1
    assert " interconnect\n" in outcome.out
    assert "This card has no FP8 units" in outcome.out
    assert outcome.out.endswith(" ".join(PINNED) + "\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "emulated"),
    [("precision=fp8_block mesh=8x1", True), ("precision=mxfp8 hardware=b200 mesh=4x2", False)],
)
def test_the_page_owns_up_to_a_recipe_with_tiles(cli, settings, emulated):
    held = "model=llama_8b seq_len=4096 rules=fsdp_tp model.remat=none accumulate=2 kernels=xla"
    outcome = cli("plan", *held.split(), *settings.split())
    said = "has no FP8 matmul for this recipe's scales" in outcome.out + outcome.err
    [gain] = re.findall(r"^FP8 +([\d.]+) times", outcome.out, re.MULTILINE)
    assert (outcome.code, said, float(gain) < 1) == (0, emulated, emulated)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "native"), [("b200", True), ("h100", False)])
def test_the_page_calls_nvfp4_fp4(cli, card, native):
    held = "model=llama_8b model.layers=1 mesh=1x1 rules=dp model.remat=none accumulate=1"
    _, page, notes = cli("plan", *held.split(), "precision=nvfp4", f"hardware={card}")
    assert "no cost rule" not in page + notes
    assert re.search(r"^FP4 +[\d.]+ times", page, re.MULTILINE) and "FP8" not in page
    assert ("% FP4 matmul" in page, "so FP4 is emulated" in page) == (native, not native)


def test_when_nothing_fits_it_names_the_fewest_devices_that_would_do(cli):
    held = [*LLAMA, "model.remat=full", "accumulate=1", "batch_size=4", "rules=fsdp_tp"]
    outcome = cli("plan", *held, "devices=1", "--json")
    assert outcome.code == 1
    assert "The nearest, mesh=1x1 rules=fsdp_tp model.remat=full accumulate=1, needs" in outcome.err
    # Weights, moments and gradients take 16 bytes x 8.03e9, or 60 GiB on each of two devices.
    assert "The fewest that would do is devices=2, with mesh=" in outcome.err
    assert not json.loads(outcome.out)["candidates"][0]["fits"]
    small = "model=mlp seq_len=1 precision=bf16 accumulate=1 hardware.memory_bytes=1e3"
    hopeless = cli("plan", *small.split())
    assert (hopeless.code, "No number of devices would do" in hopeless.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hardware=h1000", "hardware=h1000 is not known. Did you mean h100?"),
        ("hardware.fp8_tflops=-5", "hardware.fp8_tflops=-5 cannot work"),
        ("hardware.efficiency.memory=89", "Use a finite number above 0, and at most 1"),
        ("model=llama_8b devices=7", "no mesh can use devices=7 with batch_size=16"),
        (
            "model=llama_8b devices=512",
            "Use devices=128, or a batch_size that is a multiple of 64",
        ),
        ("mesh=3x1", "batch_size=16 does not split over the 3 devices"),
        ("mesh=4x2 devices=4", "mesh=4x2 has 8 devices, but devices=4"),
        ("devices=0", "devices=0 cannot work"),
        ("devices=1.5", "devices=1.5 cannot work"),
        ("devices=1e9", "too many to plan for"),
        ("price=$2", "price=$2 cannot work"),
        ("precision.margin=-1", "precision.margin=-1 cannot work"),
        ("--roofline chart.txt", "Name a .png, .svg or .pdf file"),
        ("--bench missing.json", "--bench missing.json cannot be read as JSON"),
    ],
)
def test_bad_input(cli, arguments, message):
    outcome = cli("plan", *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize("key", yaml.safe_load((CONFIG_DIR / "hardware/h100.yaml").read_text()))
def test_a_card_that_lacks_a_figure(cli, tmp_path, key):
    figures = yaml.safe_load((CONFIG_DIR / "hardware/h100.yaml").read_text())
    del figures[key]
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/mine.yaml").write_text(yaml.safe_dump(figures))
    outcome = cli("plan", "hardware=mine", "optimizer.offload=true", "--config-dir", tmp_path)
    assert (outcome.code, f"hardware.{key}" in outcome.err) == (2, True)
    if key == "host_bytes_per_second":  # Only an offload needs it.
        load_config(["hardware=mine"], str(tmp_path)).hardware.check_plannable()


def test_a_card_is_not_mistaken_for_one_with_a_longer_name():
    card = load_config(["hardware=l4"]).hardware
    assert card.describes("NVIDIA L4") and not card.describes("NVIDIA L40S")


def test_every_shipped_card_can_be_planned_for():
    for path in CONFIG_DIR.glob("hardware/*.yaml"):
        card = load_config([f"hardware={path.stem}"]).hardware
        card.check_plannable()
        assert (card.fp8_tflops or 0) == pytest.approx(
            2 * card.bf16_tflops * card.has_fp8_units, rel=0.01
        )


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"device": "cpu", "rates": {}}, "was measured on cpu, and says nothing of NVIDIA H100"),
        ({"device": H100, "rates": {"bf16": 2e15}}, "its bf16 rate is 202% of the card's peak"),
        ({"device": H100, "rates": {"bf16": -1}}, "bf16=-1 cannot work"),
        ({"device": H100, "results": [], "dim": 8, "devices": 1}, "times neither bf16 nor fp8"),
        ([H100], "is not a whole result of `fp8train bench --json`"),
    ],
)
def test_a_bench_result_that_cannot_serve(cli, tmp_path, result, message):
    (tmp_path / "bench.json").write_text(json.dumps(result))
    outcome = cli("plan", "--bench", "bench.json")
    assert (outcome.code, message in outcome.err) == (2, True)


@pytest.mark.slow
def test_bench_results_replace_the_factors(cli, tmp_path):
    """A CPU stands in for the card, with a peak so low that its matmuls explain the step's time."""
    card = ["hardware.name=cpu", "hardware.memory_bytes_per_second=1e13"]
    rates = json.loads(cli("bench", "--rates", "--dim=64", "mesh=2x1", "--rounds=1", "--json").out)
    assert set(rates["rates"]) == {"bf16", "memory", "link"}
    del rates["rates"]["bf16"]
    (tmp_path / "rates.json").write_text(json.dumps(rates), encoding="utf-16")  # as PowerShell does

    held = "model.layers=1 precision=bf16 mesh=1x1 model.remat=none accumulate=1"
    tiny = [*SMALL, *held.split()]
    step = json.loads(cli("bench", *tiny, "--rounds=1", "--json").out)
    step["results"][0]["median_seconds"] = 1.0
    (tmp_path / "step.json").write_text(json.dumps(step))
    card.append(f"hardware.bf16_tflops={5 * step['flops'] / 1e12}")

    outcome = cli("plan", *tiny, *card, "--bench=rates.json", "--bench=step.json", "--json")
    report = json.loads(outcome.out)
    assert report["efficiency"]["memory"] == rates["rates"]["memory"] / 1e13
    assert report["efficiency"]["bf16"] == pytest.approx(0.2, rel=0.1)
    assert report["candidates"][0]["step_seconds"] == pytest.approx(1.0, rel=1e-3)
