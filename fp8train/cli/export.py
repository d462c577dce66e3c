"""Write a run, or an imported model, as a folder that `transformers` loads."""

from typing import Any

from fp8train.cli.arguments import ModelCommand
from fp8train.tracking.console import say

_SHIFT = (
    "loss {wide:.4f} in bf16, {fp8_weights:.4f} with FP8 weights, and {fp8:.4f} with FP8 inputs "
    "too: {shift:+.2%}, over {tokens:,} tokens"
)
_BASE_SHIFT = (
    "loss {trained:.4f} as trained, over the FP8 base, and {wide:.4f} over the wide base: "
    "{shift:+.2%}, over {tokens:,} tokens"
)


def run(arguments: list[str]) -> int:
    parser = ModelCommand("export", __doc__, runs=False)
    parser.add("--out", "DIR", "a new or an empty folder", required=True)
    help = "fp32, bf16, fp16, or fp8 for serving. By default as stored: a run's weights are fp32"
    parser.add("--dtype", "TYPE", help)
    parser.add("--data", "PATH", "to measure the shift in loss on; by default a run's held-out")
    parser.add("--adapter", None, "write a LoRA run's adapter for PEFT, and do not merge it")
    model, options = parser.read_model(arguments)

    def written(done: dict[str, Any]) -> None:
        what = "an adapter for a {architecture}," if options["adapter"] else "a {architecture}"
        if not parser.as_json:
            say(f"wrote {{out}}: {what} of {{parameters:,}} parameters in {{dtype}}".format(**done))

    parser.show(model.export(**options, on_written=written), _show_shifts)
    return 0


def _show_shifts(done: dict[str, Any]) -> None:
    for key, text in {"base_loss": _BASE_SHIFT, "loss": _SHIFT}.items():
        if done.get(key):
            say(text.format(**done[key]))
