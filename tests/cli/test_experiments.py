"""The shipped experiments, on their real data. `benchmarks/quality.py` runs them in full."""

import json

from fp8train.config.compose import load_config
from fp8train.sharding.devices import local_mesh
from fp8train.training.describe import parameter_count
from fp8train.training.step import Program


def test_shakespeare_has_nanogpts_split_and_budget(cli, reference_data):
    overrides = ["experiment=shakespeare", f"data.path={reference_data}/tinyshakespeare.txt"]
    (source,) = json.loads(cli("prepare", *overrides, "--json").out)["sources"]
    assert (source["tokens"], source["held_out_tokens"]) == (1_115_394 + 1, 111_540)
    config = load_config(overrides)
    assert config.steps * config.batch_size * config.seq_len <= 1_536_000
    assert config.eval.max_tokens >= source["held_out_tokens"]
    resolved = config.resolved(steps=config.steps, tokenizer_size=256)
    assert parameter_count(Program(resolved, local_mesh((1, 1)))) <= 900_000
