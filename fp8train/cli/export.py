"""Write a run, or an imported model, as a folder that `transformers` loads."""

import json

from fp8train.cli.arguments import SourceParser
from fp8train.files import refuse_url
from fp8train.tracking.console import say

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def run(arguments: list[str]) -> int:
    parser = SourceParser("export", __doc__)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or an empty folder")
    parser.add_argument(
        "--dtype",
        choices=[*_DTYPES.values(), *_DTYPES],
        help="by default as stored: a run's weights are float32",
    )
    args = parser.read(arguments)
    refuse_url("--out", args.out)

    from fp8train.inference.export import export
    from fp8train.inference.source import open_source

    done = export(
        open_source(args.source, args.step), args.out, _DTYPES.get(args.dtype, args.dtype)
    )
    summary = "wrote {out}: a {architecture} of {parameters:,} parameters in {dtype}"
    say(json.dumps(done, indent=2) if args.json else summary.format(**done))
    return 0
