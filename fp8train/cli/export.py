"""Write a run, or an imported model, as a folder that `transformers` loads."""

import functools
from typing import Any

from fp8train.cli.arguments import ModelCommand
from fp8train.tracking.console import say

_LOSSES = (
    "loss {wide:.4f} in bf16, {weights:.4f} with {form} weights, and {served:.4f} with {form} "
    "inputs too"
)
_INPUTS = "loss {weights:.4f} with the trained weights, and {served:.4f} with {form} inputs too"
_SHIFT = (
    ": {shift:+.2%} (95% interval {interval[0]:+.2%} to {interval[1]:+.2%}), over {tokens:,} tokens"
)
_TRAINED = "loss {trained:.4f} in the run's own recipe, which rounds the inputs as well"
_BASE_SHIFT = (
    "loss {trained:.4f} as trained, over the FP8 base, and {wide:.4f} over the wide base: "
    "{shift:+.2%}, over {tokens:,} tokens"
)
_REASONS = {
    "shift": "for --max-shift",
    "trained": "as the run did not train them in NVFP4",
    "width": "for their width",
    "stacked": "as the family stacks them",
}


def run(arguments: list[str]) -> int:
    parser = ModelCommand("export", __doc__, runs=False)
    parser.add("--out", "DIR", "a new or an empty folder", required=True)
    help = "fp32, bf16, fp16; or fp8 or nvfp4 for serving. By default as stored: fp32 for a run"
    parser.add("--dtype", "TYPE", help)
    help = "text to calibrate on, and to measure the shift in loss on; by default a run's own"
    parser.add("--data", "PATH", help)
    help = (
        "the most by which quantizing may raise the loss, such as 0.02 or 2%%. Sites stay wide to "
        "meet it. By default 2%% for fp8, and 5%% for nvfp4"
    )
    parser.add("--max-shift", "SHARE", help)
    parser.add("--adapter", None, "write a LoRA run's adapter for PEFT, and do not merge it")
    model, options = parser.read_model(arguments)

    def written(done: dict[str, Any]) -> None:
        what = "an adapter for a {architecture}," if options["adapter"] else "a {architecture}"
        if not parser.as_json:
            say(f"wrote {{out}}: {what} of {{parameters:,}} parameters in {{dtype}}".format(**done))

    done = model.export(**options, on_written=written)
    parser.show(done, functools.partial(_show, dtype=options.get("dtype", "")))
    return 0


def _show(done: dict[str, Any], dtype: str) -> None:
    for reason, phrase in _REASONS.items():
        if sites := [x for x in done.get("wide_sites", ()) if x["reason"] == reason]:
            count = sum(len(x["layers"]) for x in sites)
            say(f"{count:,} of {done['sites']:,} sites stay in bf16, {phrase}:")
        for x in sites:
            say(f"  {x['site']} in layer{'s' * (len(x['layers']) > 1)} {_listed(x['layers'])}")
    if done.get("base_loss"):
        say(_BASE_SHIFT.format(**done["base_loss"]))
    if loss := done.get("loss"):
        named = {"form": dtype.upper(), "weights": loss[f"{dtype}_weights"], "served": loss[dtype]}
        say(((_INPUTS if "trained" in loss else _LOSSES) + _SHIFT).format(**loss, **named))
        if loss.get("trained"):
            say(_TRAINED.format(**loss))
    if done.get("advice"):
        say(done["advice"])


def _listed(numbers: list[int]) -> str:
    """Write ascending numbers with each run of neighbours as a range.

    >>> _listed([0, 2, 3, 4, 7])
    '0, 2-4, 7'
    """
    firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
