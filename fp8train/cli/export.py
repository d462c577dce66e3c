"""Write a run, or an imported model, as a folder that `transformers` loads."""

import json

from fp8train.cli.arguments import SourceParser
from fp8train.errors import UsageError
from fp8train.files import refuse_url
from fp8train.tracking.console import say

_SHIFT = (
    "loss {wide:.4f} in bf16, {fp8_weights:.4f} with FP8 weights, and {fp8:.4f} with FP8 inputs "
    "too: {shift:+.2%}, over {tokens:,} tokens"
)
_BASE_SHIFT = (
    "loss {trained:.4f} as trained, over the FP8 base, and {wide:.4f} over the wide base: "
    "{shift:+.2%}, over {tokens:,} tokens"
)
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def run(arguments: list[str]) -> int:
    parser = SourceParser("export", __doc__)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or an empty folder")
    parser.add_argument(
        "--dtype",
        choices=[*_DTYPES.values(), *_DTYPES, "fp8"],
        help="by default as stored: a run's weights are float32. fp8 is for serving",
    )
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="on which the shift in loss is measured; by default a run's held-out",
    )
    parser.add_argument(
        "--adapter",
        action="store_true",
        help="write a LoRA run's adapter for PEFT, and do not merge it",
    )
    args = parser.read(arguments)
    refuse_url("--out", args.out)
    if args.adapter and args.dtype == "fp8":
        raise UsageError(
            "--adapter writes wide matrices, and --dtype fp8 a merged model. Drop one."
        )

    from fp8train.inference.export import export
    from fp8train.inference.shift import Shifts
    from fp8train.inference.source import open_source

    source = open_source(args.source, args.step, args.base)
    shifts = Shifts(source, args.data, served=args.dtype == "fp8")
    done = export(source, args.out, _DTYPES.get(args.dtype, args.dtype), adapter=args.adapter)
    if not args.json:
        what = "an adapter for a {architecture}," if args.adapter else "a {architecture}"
        say(f"wrote {{out}}: {what} of {{parameters:,}} parameters in {{dtype}}".format(**done))
    done |= shifts.measure(done["out"])
    if args.json:
        say(json.dumps(done, indent=2))
        return 0
    for key, text in {"base_loss": _BASE_SHIFT, "loss": _SHIFT}.items():
        if done.get(key):
            say(text.format(**done[key]))
    return 0
