"""Build the token cache of a config's data, with no accelerator."""

import json

from fp8train.cli.arguments import Parser
from fp8train.config.compose import load_config
from fp8train.telemetry.console import say, say_facts, source_line
from fp8train.training.inputs import open_corpus


def run(arguments: list[str]) -> int:
    args = Parser("prepare", __doc__).parse_intermixed_args(arguments)
    config, corpus = open_corpus(load_config(args.overrides, args.config_dir))
    assert config.steps
    sources = corpus.describe(config.steps * config.batch_size)
    if args.json:
        tokens = sum(source["tokens"] for source in sources)
        say(json.dumps({"tokens": tokens, "sources": sources}, indent=2))
        return 0
    for source in sources:
        say_facts([("data", source_line(source)), ("cache", source["cache"])])
    return 0
