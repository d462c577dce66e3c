"""Score a run or a Hugging Face model on all of some data: its loss and perplexity."""

from typing import get_args

from fp8train.cli.arguments import ModelCommand
from fp8train.config.data import FileFormat
from fp8train.tracking.console import say

_RESULT = "loss {loss:.4f}  perplexity {perplexity:,.3f}  over {tokens:,} tokens"


def run(arguments: list[str]) -> int:
    parser = ModelCommand("eval", __doc__)
    parser.add("--data", "PATH", "as data.path for train", required=True)
    for key in ("text_field", "encoding", "subset", "split"):
        parser.add(f"--{key.replace('_', '-')}", "NAME", f"as data.{key}")
    parser.add_argument("--format", choices=get_args(FileFormat), help="as data.format")
    help = "tokens in a row; by default a run's, or 1,024; more for a long conversation"
    parser.add("--seq-len", "N", help)
    parser.add("--cache", "TYPE", "score through a KV cache in bf16 or fp8")
    model, options = parser.read_model(arguments)
    parser.show(model.evaluate(**options), lambda result: say(_RESULT.format(**result)))
    return 0
