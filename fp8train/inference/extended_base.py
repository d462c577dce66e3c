"""The base of an adapter that was trained under another RoPE than its base declares.

PEFT takes RoPE from the base's config.json, and an adapter has no way to change it. So the export
holds a base of its own: that config with the run's RoPE, beside links to the base's other files.
"""

import json
from pathlib import Path
from typing import Any

from fp8train.config.model import ModelConfig
from fp8train.errors import Failure, UsageError, warn
from fp8train.files import write_atomically
from fp8train.hub import ModelFiles
from fp8train.models.hub_config import pretrained_model, text_config, to_config_json
from fp8train.models.hub_rope import with_rope
from fp8train.models.huggingface import Safetensors
from fp8train.runs.base import Base

FOLDER = "base"  # within the adapter's


def outgrown_base(base: Base, model: ModelConfig) -> ModelFiles | None:
    """Return the files of a run's base if their RoPE is not that of its `model`."""
    if "seed" in base.record:
        return None
    name = base.record.get("pretrained")
    try:
        theirs = pretrained_model(ModelFiles(name)) if name else Base.named(str(base)).model
    except Failure:  # The adapters alone need no base.
        warn(
            f"the base, {base}, did not open, so the adapter takes its RoPE as it is. If the run "
            "set model.rope_theta or model.rope_scaling, export it again with --base."
        )
        return None
    if theirs.ropes == model.ropes:
        return None
    if not name:
        raise UsageError(
            f"the adapters were trained under another RoPE than their base, {base}, and only a "
            "Hugging Face model can be given that. Export the run without --adapter."
        )
    return (files := ModelFiles(name)).base or files


def write_base(folder: Path, files: ModelFiles, model: ModelConfig) -> None:
    """Make `folder` the model in `files`, with the RoPE and the context of `model`."""
    Safetensors(files, pretrained_model(files))  # It fetches any weights that the cache lacks.
    path, config, own = files.find("config.json"), files.json("config.json"), to_config_json(model)
    assert path
    folder.mkdir()
    for file in path.parent.iterdir():
        if file.is_file() and file != path and not file.name.startswith("."):
            (folder / file.name).symlink_to(file.resolve())
    changed: dict[str, Any] = with_rope(config, own)
    if text_config(config) is not config:
        changed = config | {"text_config": with_rope(config["text_config"], own)}
    write_atomically(folder / "config.json", json.dumps(changed, indent=2) + "\n")
