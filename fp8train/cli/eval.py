"""Score a run or a Hugging Face model on all of some data: its loss and perplexity."""

import json
import math
import sys
import time
from typing import get_args

from fp8train.cli.arguments import SourceParser
from fp8train.config.data import DataConfig, Format
from fp8train.config.parse import Count
from fp8train.data.readers.locate import find_files, is_hub_name
from fp8train.errors import Failure, UsageError
from fp8train.tracking.console import say

_REPORT_SECONDS = 30


def run(arguments: list[str]) -> int:
    parser = SourceParser("eval", __doc__)
    parser.add_argument("--data", metavar="PATH", required=True, help="as data.path for train")
    for key in ("text_field", "encoding", "subset", "split"):
        parser.add_argument(f"--{key.replace('_', '-')}", metavar="NAME", help=f"as data.{key}")
    parser.add_argument("--format", choices=get_args(Format), help="as data.format")
    parser.add_number(
        "--seq-len",
        Count,
        None,
        "tokens in a row; by default a run's, or 1,024; more for a long conversation",
    )
    parser.add_argument("--cache", choices=["bf16", "fp8"], help="score through such a KV cache")
    parser.add_running()
    args = parser.read(arguments)
    if not args.data:
        raise UsageError("--data is empty. Give a file, a folder, a glob or a Hub data set.")
    if not is_hub_name(args.data):
        find_files(args.data)  # A typo need not wait for the model.

    from fp8train.inference import score
    from fp8train.inference.runner import Runner
    from fp8train.inference.source import open_source

    source = open_source(args.source, args.step, args.base)
    if args.cache and (args.seq_len or 0) > source.model.longest:
        raise UsageError(
            f"--seq-len {args.seq_len} is longer than the model's context of "
            f"{source.model.longest:,} tokens, which is all that its cache holds. Lower it."
        )
    runner = Runner(source, args.precision, args.mesh)
    keys = ("text_field", "encoding", "subset", "split", "format")
    data = DataConfig(args.data, pack=source.packed or None, **{k: getattr(args, k) for k in keys})
    rows, seq_len = score.open_rows(source, data, args.seq_len)
    batches = (
        score.score_through_cache(runner, rows, seq_len, args.cache)
        if args.cache
        else score.score_rows(runner, rows, seq_len)
    )
    total, tokens, shown = 0.0, 0, time.monotonic()
    for summed, count in batches:
        total, tokens = total + summed, tokens + count
        if time.monotonic() - shown > _REPORT_SECONDS:
            print(f"scored {tokens:,} tokens of at most {rows.count * seq_len:,}", file=sys.stderr)
            shown = time.monotonic()

    loss = total / tokens
    if not loss < math.log(sys.float_info.max):
        raise Failure(f"the loss is {loss}, so it has no perplexity. Check the model's weights.")
    result = {"loss": loss, "perplexity": math.exp(loss), "tokens": tokens}
    summary = "loss {loss:.4f}  perplexity {perplexity:,.3f}  over {tokens:,} tokens"
    say(json.dumps(result, indent=2) if args.json else summary.format(**result))
    return 0
