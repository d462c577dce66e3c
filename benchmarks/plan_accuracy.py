"""`plan`'s memory, collectives, traffic and time, against an H100 compile. Needs the cuda extra.

The configs are drawn at random. Once a seed's configs have guided a change to the model, they are
no longer held out: raise SEED.
"""

import argparse
import collections
import itertools
import json
import os
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import estimate
from fp8train.tools.verify.report import verify
from fp8train.tracking.console import say, say_table

SEED = 7

# Each model, with its billions of parameters.
_MODELS = {
    "model=llama_1b": 1.2,
    "model=llama_1b model.width=3072 model.heads=24 model.layers=28": 3.2,
    "model=llama_8b": 8.0,
    "model=llama_8b model.width=6144 model.heads=48 model.layers=48 model.mlp_width=24576": 27.5,
    "model=llama_70b": 70.6,
}
_RECIPES = (
    *(f"precision={name}" for name in ("fp8", "bf16", "fp8_current", "fp8_block", "mxfp8")),
    *(f"precision={name}" for name in ("fp8", "bf16", "scalify")),  # The first two count twice.
    "precision=fp8 +precision.per_layer=[{layers:[0,-1],precision:bf16}]",
)
_UNITS = {"peak": "GiB", "collectives": "GiB", "traffic": "GiB", "step": "s"}
_REMATS = ("none", "dots", "full")
_STATE_GB = 48  # the most that weights, moments and gradients may take on a device
_TOKENS = 16_384  # the most that a microbatch may put on a device


def draw(seed: int) -> Iterator[str]:
    """Models and recipes take turns. The rest is random, among layouts that one might run."""
    choose = random.Random(seed).choice
    for model, recipe in zip(itertools.cycle(_MODELS), itertools.cycle(_RECIPES)):
        while True:
            data, across = choose([1, 2, 4, 8, 16, 32, 64, 128]), choose([1, 1, 2, 4, 8])
            rules = choose(["fsdp_tp", "fsdp_tp", "embed_tp", "fsdp", "dp"])
            length, rows = choose([1024, 2048, 4096, 8192, 16384, 32768]), choose([1, 2, 4])
            shards, groups = 1 if rules == "dp" else data * across, data
            groups *= across if rules in ("fsdp", "dp") else 1
            small = 16 * _MODELS[model] / shards <= _STATE_GB
            if small and rows * length * groups / (data * across) <= _TOKENS:
                break
        accumulate = choose([1, 1, 2, 4])
        kernels = "xla" if "scalify" in recipe else choose(["xla", "pallas"])
        yield (
            f"{model} {recipe} kernels={kernels} mesh={data}x{across} rules={rules} "
            f"model.remat={choose(_REMATS)} seq_len={length} "
            f"batch_size={rows * groups * accumulate} accumulate={accumulate}"
        )


def compiled(config: str) -> dict[str, float]:
    report = verify(load_config(config.split())).report
    sent = sum(found["bytes"] for found in report["collectives"])
    figures = (report["step_peak_bytes"], sent, report["traffic_bytes"])
    return dict(zip(_UNITS, (*figures, report["schedule"]["step_seconds"]), strict=True))


def planned(config: str) -> dict[str, float]:
    request = read_request(config.split())
    (candidate,) = request.space.candidates(request.devices)
    found = estimate(request.space, candidate)
    sent = sum(found.timing.collective_bytes.values())
    figures = (found.memory.peak, sent, found.timing.traffic_bytes, found.timing.seconds)
    return dict(zip(_UNITS, figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--configs", metavar="N", type=int, default=12)
    parser.add_argument("--keep", metavar="FILE", type=Path, help="save results, and resume")
    args = parser.parse_args()
    kept: dict[str, Any] = {}
    if args.keep and args.keep.exists():
        kept = json.loads(args.keep.read_text())
    rows = []
    errors: dict[str, list[float]] = collections.defaultdict(list)
    for config in itertools.islice(draw(args.seed), args.configs):
        if config not in kept:
            kept[config] = planned(config), compiled(config)
            if args.keep:
                args.keep.write_text(json.dumps(kept))
        ours, theirs = kept[config]
        cells = []
        for figure, size in theirs.items():
            errors[figure] += [ours[figure] / size - 1] if size else []
            shown = size / 2**30 if _UNITS[figure] == "GiB" else size
            cells += [f"{shown:.2f}", f"{errors[figure][-1]:+.1%}" if size else "-"]
        rows.append([*cells, config])
    figures = (x for name, unit in _UNITS.items() for x in (f">{name} {unit}", ">error"))
    say_table([*figures, "config"], rows)
    for figure, signed in errors.items():
        say(
            f"{figure}: mean error {statistics.mean(map(abs, signed)):.1%}, "
            f"from {min(signed):+.1%} to {max(signed):+.1%}, over {len(signed)} configs"
        )


if __name__ == "__main__":
    main()
