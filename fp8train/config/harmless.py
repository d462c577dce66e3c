"""The settings that cannot change a run's result. Any that is not named here can."""

import json
from collections.abc import Mapping
from typing import Any

from fp8train.config.changes import flatten

# These change at most its rounding.
_HOW = ("mesh", "rules", "kernels", "unroll", "hardware", "model.remat", "optimizer.offload")
_AROUND = (
    *("run_dir", "profile", "compile_cache", "log", "checkpoint", "diagnostics", "timeout"),
    *("max_skipped_steps", "plugins", "trackers", "eval.prompt", "eval.sample_tokens", "blanks"),
    *("data.cache_dir", "data.workers"),
)
# These are compared by what they come to, and not by how they are spelt.
_BY_CONTENT = (
    *("init_from", "branch_from", "model.pretrained", "model.revision", "lora.base_path"),
    *("steps", "epochs", "tokens", "data.sources", "data.tokenizer", "data.chat_template"),
    *(f"data.{key}" for key in ("path", "val_path", "val_fraction", "max_tokens", "text_field")),
    *(f"data.{key}" for key in ("subset", "split", "val_split", "revision", "files", "format")),
    *("data.encoding", "data.pack", "data.special_tokens"),
)


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that may decide a result, under dotted keys. The guard's are left out."""
    flat = json.loads(json.dumps(flatten(settings)))
    harmless = [*_HOW, *_AROUND, *_BY_CONTENT, "guard"]
    harmless += ["eval.every"] * (not flat.get("eval.patience"))
    # The experts' balancing loss is taken over each microbatch.
    harmless += ["accumulate"] * (
        not flat.get("model.experts") or flat.get("model.balance_loss") == 0
    )
    sections = tuple(f"{key}." for key in harmless)
    return {key: x for key, x in flat.items() if not f"{key}.".startswith(sections)}
