"""`plan`'s memory and collective bytes, against a compile for the H100. Needs the cuda extra."""

import argparse
import collections
import json
import os
import statistics
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.config.compose import load_config
from fp8train.plan.report import plan
from fp8train.plan.request import read_request
from fp8train.telemetry.console import say, say_table
from fp8train.training.verify import verify

_KEYS = (
    "model",
    "mesh",
    "rules",
    "batch_size",
    "accumulate",
    "seq_len",
    "precision",
    "model.remat",
)

# The model was shaped on these, by reading their HLO.
TUNING = """
    llama_1b   1x1    fsdp_tp   2    1  4096   fp8      none  kernels=xla
    llama_1b   8x1    fsdp_tp   32   1  2048   bf16     dots  kernels=xla
    llama_1b   4x1    dp        8    2  2048   fp8      full  kernels=xla
    llama_8b   8x1    fsdp_tp   32   4  8192   fp8      dots  kernels=pallas
    llama_8b   4x2    fsdp_tp   8    1  4096   fp8      none  kernels=pallas
    llama_8b   4x4    embed_tp  16   1  8192   bf16     full  kernels=xla
    llama_8b   8x2    fsdp_tp   8    1  2048   scalify  dots
    llama_70b  16x8   fsdp_tp   64   2  8192   fp8      full  kernels=xla
    llama_70b  256x1  fsdp_tp   256  1  4096   fp8      full  kernels=pallas
"""

# Nothing may be tuned on these. A config that has guided a change moves to the list above.
HELD_OUT = """
    llama_1b   1x1    fsdp_tp   8    1  2048   fp8      dots
    llama_1b   1x1    fsdp_tp   4    4  16384  bf16     full
    llama_1b   2x2    fsdp_tp   16   1  4096   bf16     none
    llama_1b   8x1    dp        64   2  1024   bf16     none
    llama_1b   4x2    fsdp      32   1  8192   fp8      full
    llama_1b   2x1    fsdp_tp   4    1  2048   fp32     dots
    llama_1b   4x1    fsdp_tp   16   1  1024   scalify  none
    llama_1b   4x1    fsdp_tp   16   2  4096   fp8      dots  model.width=3072 model.heads=24 model.layers=28
    llama_8b   8x1    fsdp_tp   8    1  8192   bf16     none
    llama_8b   8x1    fsdp_tp   16   1  4096   fp8      none
    llama_8b   8x1    fsdp_tp   16   2  32768  fp8      full
    llama_8b   2x4    fsdp_tp   16   4  8192   bf16     dots
    llama_8b   1x8    fsdp_tp   4    1  16384  fp8      dots
    llama_8b   16x2   embed_tp  64   2  2048   fp8      none
    llama_8b   64x1   fsdp_tp   512  1  4096   bf16     full
    llama_8b   8x4    fsdp_tp   32   2  4096   fp8      dots  model.width=6144 model.heads=48 model.layers=48 model.mlp_width=24576
    llama_70b  32x1   fsdp_tp   32   1  8192   bf16     full
    llama_70b  8x4    fsdp_tp   32   4  4096   bf16     dots
    llama_70b  64x2   fsdp_tp   64   1  4096   fp8      none
    llama_70b  128x4  embed_tp  512  1  16384  bf16     full
    llama_70b  64x8   fsdp_tp   256  2  8192   fp8      dots
    llama_70b  512x1  fsdp_tp   1024 1  8192   fp8      full
"""  # noqa: E501


def configs(table: str) -> list[list[str]]:
    rows = (line.split() for line in table.strip().splitlines())
    return [[*map("=".join, zip(_KEYS, row, strict=False)), *row[len(_KEYS) :]] for row in rows]


def measure(overrides: list[str]) -> dict[str, Any]:
    compiled = verify(load_config(overrides)).report
    collectives: dict[str, int] = collections.Counter()
    for found in compiled["collectives"]:
        collectives[found["op"]] += found["bytes"]
    roomy = [*overrides, "hardware.memory_bytes=1e15"]  # Whether it fits is not the question.
    (planned,) = plan(read_request(roomy))["candidates"]
    return {
        "peak": [planned["peak_bytes"], compiled["peak_bytes"]],
        "collectives": [sum(planned["collective_bytes"].values()), sum(collectives.values())],
        "by_kind": [planned["collective_bytes"], collectives],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tuning", action="store_true", help="use the configs that it was tuned on"
    )
    parser.add_argument(
        "--keep", metavar="FILE", type=Path, help="save results, and resume from it"
    )
    parser.add_argument("--first", metavar="N", type=int, help="stop after this many configs")
    args = parser.parse_args()
    results = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    rows = []
    errors: dict[str, list[float]] = collections.defaultdict(list)
    for overrides in configs(TUNING if args.tuning else HELD_OUT)[: args.first]:
        if (name := " ".join(overrides)) not in results:
            results[name] = measure(overrides)
            if args.keep:
                args.keep.write_text(json.dumps(results))
        rows.append([" ".join(override.partition("=")[2] for override in overrides)])
        for figure in ("peak", "collectives"):
            planned, compiled = results[name][figure]
            errors[figure] += [planned / compiled - 1] if compiled else []
            error = f"{errors[figure][-1]:+.1%}" if compiled else "-"
            rows[-1] += [f"{planned / 2**30:.2f}", f"{compiled / 2**30:.2f}", error]
    figures = [">planned GiB", ">compiled", ">error"]
    say_table([" ".join(_KEYS), *figures, ">collectives: planned", *figures[1:]], rows)
    for figure, signed in errors.items():
        sizes = list(map(abs, signed))
        say(f"{figure}: mean {statistics.mean(sizes):.1%}, worst {max(sizes):.1%}, of {len(sizes)}")


if __name__ == "__main__":
    main()
