"""Build the token cache of a config's data, with no accelerator; or show its first documents."""

import contextlib
import itertools
import json
import os
import sys
from typing import Any

from fp8train.cli.arguments import Command, ConfigCommand
from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, convert
from fp8train.config.schema import Config
from fp8train.data.tokenizer import Tokenizer, load_tokenizer
from fp8train.errors import UsageError, printable
from fp8train.parallel.cluster.place import find_place
from fp8train.runs.settings import load_config
from fp8train.tracking.console import say, say_facts
from fp8train.training.inputs import open_data
from fp8train.training.objectives import objective_of

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_SHOWN_TOKENS = 8192  # of a document, on the console
_SHOWN_CHARS = 200  # of a field that goes to the rewards


def run(arguments: list[str]) -> int:
    parser = ConfigCommand("prepare", __doc__)
    parser.add("--show", "N", "print the first N documents, and build nothing")
    options = parser.read(arguments)
    count = convert(Count | None, options.get("show"), "--show")
    config = load_config(options["overrides"], options.get("config_dir"))
    if count:
        _show(config, count, parser)
        return 0
    with contextlib.ExitStack() as stack:
        if place := find_place(os.environ):
            os.environ["JAX_PLATFORMS"] = "cpu"  # JAX only lets the processes meet.
            from fp8train.cli.together import together

            stack.enter_context(together(place, config.timeout))
        _build(config, parser)
    return 0


def _build(config: Config, parser: Command) -> None:
    config, data = open_data(config)
    assert config.steps
    sources = data.describe(config.steps * config.batch_size)

    def show(_: Any) -> None:
        for source in sources:
            cache = [("cache", source["cache"])] if "cache" in source else []
            say_facts([("data", objective_of(config).source_line(source)), *cache])

    parser.show({"tokens": sum(x.get("tokens", 0) for x in sources), "sources": sources}, show)


def _show(config: Config, count: int, parser: Command) -> None:
    if not isinstance(config.model, ModelConfig):
        raise UsageError("--show is for text, and model=mlp reads images. Drop it.")
    tokenizer = load_tokenizer(config.data.tokenizer)
    longest = (
        (config.model.longest or sys.maxsize) if "seq_len" in config.blanks else config.seq_len
    )
    documents = objective_of(config).documents(tokenizer, count, longest)
    if parser.as_json:
        say(json.dumps({"documents": documents}))
        return
    say(f"What is between {_OPEN} and {_CLOSE} is scored.")
    for name, own in itertools.groupby(documents, lambda document: document["source"]):
        for number, document in enumerate(own, 1):
            say(f"\n== {f'{name}, ' * bool(config.data.sources)}{_title(number, document)}")
            say(_marked(document, tokenizer))
            for field, value in document.get("fields", {}).items():
                say(printable(f"  {field}: {value}"[:_SHOWN_CHARS]))


def _title(number: int, document: dict[str, Any]) -> str:
    tokens, scored, cut = len(document["tokens"]), document["scored"], document["cut_at"]
    title = document.get("title") or f"document {number}"
    title += f": {'over ' * (not document['whole'])}{tokens:,} tokens"
    title += f", {sum(scored):,} scored" * document["whole"]
    if cut:
        title += f"; cut off after {cut:,}" if any(scored[:cut]) else "; left out"
        title += ", unless you raise seq_len"
    return title


def _marked(document: dict[str, Any], tokenizer: Tokenizer) -> str:
    """Return the document's text, with the scored stretches in brackets.

    On a terminal they are also green, and special tokens are underlined.
    """
    ids, special = document["tokens"][:_SHOWN_TOKENS], set(tokenizer.special.values())
    marks, text, at = zip(ids, document["scored"], strict=False), [], 0

    def styled(part: str, on: int, off: int) -> str:
        return f"\x1b[{on}m{part}\x1b[{off}m" if sys.stdout.isatty() else part

    for scored, stretch in itertools.groupby(marks, lambda pair: pair[1]):
        parts = []
        for is_special, group in itertools.groupby(stretch, lambda pair: pair[0] in special):
            # With the token before it, since a decoder may drop the space that starts a text.
            lead, stop = ids[max(at - 1, 0) : at], at + len(list(group))
            before, own = (tokenizer.decode(x, special=True) for x in (lead, lead + ids[at:stop]))
            own, at = printable(own[len(before) :], keep="\n\t"), stop
            parts.append(styled(own, 4, 24) if is_special else own)
        text.append(styled(_OPEN + "".join(parts) + _CLOSE, 32, 39) if scored else "".join(parts))
    return "".join(text) + " [and more]" * (at < len(document["tokens"]))
