"""Score a run or a Hugging Face model on all of some data, or on benchmark tasks."""

from typing import Any, get_args

from fp8train.cli.arguments import ModelCommand
from fp8train.config.data import FileFormat
from fp8train.tracking.console import say, say_table

_RESULT = "loss {loss:.4f}  perplexity {perplexity:,.3f}  over {tokens:,} tokens"


def run(arguments: list[str]) -> int:
    parser = ModelCommand("eval", __doc__)
    parser.add("--data", "PATH", "as data.path for train")
    for key in ("text_field", "encoding", "subset", "split"):
        parser.add(f"--{key.replace('_', '-')}", "NAME", f"as data.{key}")
    parser.add_argument("--format", choices=get_args(FileFormat), help="as data.format")
    help = "tokens in a row; by default a run's, or 1,024; more for a long conversation"
    parser.add("--seq-len", "N", help)
    parser.add("--cache", "TYPE", "score through a KV cache in bf16 or fp8")
    parser.add("--tasks", "NAME,...", "tasks of lm-evaluation-harness; needs the extra tasks")
    parser.add("--include-path", "DIR", "a folder of your own tasks")
    parser.add("--shots", "N", "examples before each question; by default the task's own")
    parser.add("--limit", "N", "the most questions of each task")
    parser.add("--chat", None, "put the tasks' questions through the chat template")
    model, options = parser.read_model(arguments)
    parser.show(model.evaluate(**options), _show)
    return 0


def _show(result: dict[str, Any]) -> None:
    if "loss" in result:
        say(_RESULT.format(**result))
    rows = []
    for task, metrics in result.get("tasks", {}).items():
        for key in (key for key in metrics if "_stderr" not in key):
            name, comma, own_filter = key.partition(",")
            error = metrics.get(f"{name}_stderr{comma}{own_filter}")
            rows.append(
                [task, key, f"{metrics[key]:,.4f}", "" if error is None else f"{error:.4f}"]
            )
    if rows:
        say_table(["task", "metric", ">value", ">standard error"], rows)
