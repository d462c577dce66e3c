"""Build the token cache of a config's data, with no accelerator."""

import json

from fp8train.cli.arguments import Parser
from fp8train.runs.settings import load_config
from fp8train.tracking.console import say, say_facts
from fp8train.training.inputs import open_data
from fp8train.training.tasks import task_of


def run(arguments: list[str]) -> int:
    args = Parser("prepare", __doc__).parse_intermixed_args(arguments)
    config, data = open_data(load_config(args.overrides, args.config_dir))
    assert config.steps
    sources = data.describe(config.steps * config.batch_size)
    if args.json:
        tokens = sum(source.get("tokens", 0) for source in sources)
        say(json.dumps({"tokens": tokens, "sources": sources}, indent=2))
        return 0
    for source in sources:
        cache = [("cache", source["cache"])] if "cache" in source else []
        say_facts([("data", task_of(config).source_line(source)), *cache])
    return 0
