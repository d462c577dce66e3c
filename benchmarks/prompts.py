"""The prompts and the reward that GRPO's benchmarks share."""

import json
from pathlib import Path
from typing import Any

from benchmarks.runs import reference_data

REWARD = "objective.rewards=[benchmarks.prompts.length]"


def length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def write_prompts(folder: Path) -> Path:
    """Write 64 lines of Shakespeare, of about one length, as prompts. Returns the file."""
    lines = reference_data("shakespeare").read_text().splitlines()
    prompts = [{"prompt": line} for line in lines if 30 < len(line) < 40][:64]
    (path := folder / "prompts.json").write_text(json.dumps(prompts))
    return path
