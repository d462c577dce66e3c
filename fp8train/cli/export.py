"""Write a run, or an imported model, as a folder that `transformers` loads."""

import json
import logging

from fp8train.cli.arguments import SourceParser
from fp8train.errors import UsageError
from fp8train.files import refuse_url
from fp8train.tracking.console import say

log = logging.getLogger(__name__)

_SHIFT = (
    "loss {wide:.4f} in bf16, {fp8_weights:.4f} with FP8 weights, and {fp8:.4f} with FP8 inputs "
    "too: {shift:+.2%}, over {tokens:,} tokens"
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
        help="on which fp8's loss is measured; by default a run's held-out",
    )
    args = parser.read(arguments)
    refuse_url("--out", args.out)
    if args.data is not None and (args.dtype != "fp8" or not args.data):
        raise UsageError("--data takes a path, on which --dtype fp8 is measured. Pass both.")

    from fp8train.inference.export import export
    from fp8train.inference.shift import measure_shift, rows_to_score
    from fp8train.inference.source import open_source

    source = open_source(args.source, args.step)
    rows = args.data and rows_to_score(source, args.data)  # Bad data is refused before any write.
    done = export(source, args.out, _DTYPES.get(args.dtype, args.dtype))
    if not args.json:
        say("wrote {out}: a {architecture} of {parameters:,} parameters in {dtype}".format(**done))
    if args.dtype == "fp8":
        try:
            rows = rows or rows_to_score(source, None)
        except UsageError as error:
            log.warning(f"the shift in loss is not measured: {error} --data PATH measures it.")
        done["loss"] = measure_shift(source, done["out"], *rows) if rows else None
    if args.json:
        say(json.dumps(done, indent=2))
    elif done.get("loss"):
        say(_SHIFT.format(**done["loss"]))
    return 0
