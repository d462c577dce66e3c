"""The model and the text on which the benchmarks of pretrained models run."""

import itertools
import json
from pathlib import Path

from benchmarks.runs import reference_data

SMOL = "HuggingFaceTB/SmolLM2-135M"


def speeches() -> list[str]:
    """Those of Tiny Shakespeare, each under its speaker's name."""
    return reference_data("shakespeare").read_text().strip().split("\n\n")


def write_dialogue(path: Path, lines: list[str], longest: int) -> Path:
    """Each speech as the answer to the one before, if they have at most `longest` characters."""
    pairs = (pair for pair in itertools.pairwise(lines) if sum(map(len, pair)) <= longest)
    text = "".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
