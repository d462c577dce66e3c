"""Whole steps: beside bf16, PyTorch, PEFT and the schedule's prediction."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace

from benchmarks import lora_speed
from benchmarks.gpu_report.setting import Rows, Setting
from fp8train.cli.bench import recipe_configs
from fp8train.config.compose import shipped
from fp8train.config.schema import Config
from fp8train.runs.settings import load_config
from fp8train.tools.bench.report import bench

_NO_STEP = "not compared: the part `step` has not timed fp8"


def timed(setting: Setting, title: str, configs: dict[str, Config], dim: int | None = None) -> Rows:
    """Time these side by side, and keep the report under its title."""
    report = bench(configs, setting.size.rounds, dim)
    medians = {result["recipe"]: result["median_seconds"] for result in report["results"]}
    setting.keep(title, {"device": report["device"], "devices": report["devices"], **medians})
    for result in report["results"]:
        share = f", {result['peak_share']:.0%} of the bf16 peak" if result["peak_share"] else ""
        ratio, milliseconds = result["time_ratio_to_bf16"], 1000 * result["median_seconds"]
        speed = "emulated" if result["emulated"] else f"{1 / ratio:.2f} x bf16's speed"
        yield f"{title}: {result['recipe']}", f"{milliseconds:.2f} ms, {speed}{share}"


def beside_bf16(overrides: str, recipe: str = "fp8") -> dict[str, Config]:
    configs = recipe_configs([*overrides.split(), f"precision={recipe}"])
    return {name: configs[name] for name in ("bf16", recipe)}


def whole(setting: Setting) -> Rows:
    yield from timed(setting, "step", beside_bf16(setting.size.timed))


def plain(setting: Setting) -> Rows:
    configs = beside_bf16(setting.size.timed)
    configs["fp8 kernels=xla"] = replace(configs.pop("fp8"), kernels="xla")
    yield from timed(setting, "step with no kernels", configs)


def experts(setting: Setting) -> Rows:
    yield from timed(setting, "step with experts", beside_bf16(setting.size.experts, "fp8_block"))


def pytorch(setting: Setting) -> Rows:
    if not importlib.util.find_spec("torch"):
        yield "step in PyTorch", "not timed: it needs the `peer` extra"
        return
    command = [sys.executable, "-m", "benchmarks.torch_step", f"--rounds={setting.size.rounds}"]
    output = subprocess.check_output([*command, *setting.size.timed.split()])
    peer, ours = json.loads(output.splitlines()[-1]), setting.kept("step")
    for name, result in peer["results"].items():
        shown = f"not timed: {result}" if isinstance(result, str) else f"{1000 * result:.2f} ms"
        yield f"step in PyTorch {peer['torch']}: {name}", shown
    seconds = [x for x in peer["results"].values() if not isinstance(x, str)]
    if "fp8" not in ours:
        speed = _NO_STEP
    elif not seconds or peer["device"] != ours["device"]:
        speed = f"not compared: PyTorch has not run on the {ours['device']}"
    elif ours["device"] == "cpu":
        speed = "emulated"
    elif ours["devices"] > 1:
        speed = "not compared: PyTorch takes one GPU. Set CUDA_VISIBLE_DEVICES=0"
    else:
        speed = f"{min(seconds) / ours['fp8']:.2f} x its speed"
    yield "fp8 against PyTorch's fastest", speed


def schedule(setting: Setting) -> Rows:
    """`verify`'s prediction for the card that ran the step. With a CPU, it is for an H100."""
    title, ours = "the schedule's prediction of the fp8 step", setting.kept("step")
    if "fp8" not in ours:
        yield title, _NO_STEP
        return
    cards = (f"hardware={name}" for name in shipped("hardware"))
    card = next((x for x in cards if load_config([x]).hardware.describes(ours["device"])), None)
    overrides = [*setting.size.timed.split(), card or "hardware=h100", f"mesh={ours['devices']}x1"]
    command = [sys.executable, "-m", "fp8train", "verify", "precision=fp8", *overrides, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)  # whatever it finds
    if not (seconds := report.get("schedule", {}).get("step_seconds")):
        yield title, "not predicted: see the notice"
    elif card:
        yield title, f"{1000 * seconds:.2f} ms, {seconds / ours['fp8'] - 1:+.1%} from the measured"
    else:
        yield title, f"{1000 * seconds:.2f} ms on an H100; not compared with the {ours['device']}"


def lora(setting: Setting) -> Rows:
    if importlib.util.find_spec("peft"):
        yield from lora_speed.rows(setting.size.lora.split(), setting.size.rounds)
    else:
        yield "LoRA beside PEFT", "not timed: it needs the `reference` extra"
