import importlib.metadata
import json
from pathlib import Path

import jax
import pytest

from tests.helpers import SMALL


@pytest.fixture(autouse=True)
def nothing_compiles():
    compiled = []

    def listen(event, duration, **details):
        if "backend_compile" in event:
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stpes=3", "Did you mean steps?"),
        ("model.widht=3", "Did you mean model.width?"),
        ("lr=3", "Did you mean optimizer.lr?"),
        ("+colour=red", "colour is not a setting"),
        ("+precision.marign=1", "Did you mean precision.margin?"),
        ("precision=fp7", "precision=fp7 is not known"),
        ("precision=bf16 precision.margin=1", "no effect with the chosen precision"),
        ("precision=scalify precision.fp8_head=true", "does not work under scalify"),
        ("precision=fp32 precision.bf16_reduction=true", "precision.dtype is float32"),
        ("precision.fp8_head=2", "true or false"),
        ("precision.per_layer=[{precision:{recipe:wide,fp8_head:true}}]", "for the whole model"),
        ("unroll=4", "true or false"),
        ("precision.history=0", "from 1 to 65,536"),
        ("experiment=nothing", "shakespeare"),
        ("experiment=shakespeare", "tinyshakespeare.txt does not exist"),
        ("optimizer.schedule=cosin", "Did you mean cosine?"),
        ("optimizer.lr=nan", "a finite number above 0"),
        ("steps=-3", "steps=-3 cannot work"),
        ("steps=2.5", "a whole number"),
        ("steps=1,2", "--multirun"),
        ("steps", "KEY=VALUE"),
        ("steps=3 epochs=1", "Pass only one"),
        ("tokens=1e9 epochs=1", "Pass only one"),
        ("tokens=1e17", "tokens makes 781,250,000,000,000 steps"),
        ("epochs=1e300", "Lower epochs"),
        ("model.layers=1000000000", "from 1 to 4,096"),
        ("model.width=1000000000", "from 1 to 65,536"),
        ("model.vocab_size=1000000000", "from 1 to 16,777,216"),
        ("model.layers=4000 model.width=60000", "the limit is 10,000,000,000,000"),
        ("model.layers=500 model.width=30000", "Use a smaller model"),
        ("seq_len=1000000000", "from 1 to 16,777,216"),
        ("batch_size=1000000 seq_len=1000000", "a step has 1,000,000,000,000 tokens"),
        ("batch_size=100000 seq_len=4000 model.layers=999", "Use a higher accumulate"),
        ("mesh=4by2", "is not DATAxMODEL"),
        ("mesh=0x2", "is not DATAxMODEL"),
        ("mesh=4,2", "is not DATAxMODEL"),
        ("mesh={replicas:2}", 'the unknown axis "replicas". Did you mean replica?'),
        ("mesh={data:0}", "is not DATAxMODEL"),
        ("mesh={replica:3,data:2}", 'the 6 devices of mesh axes "replica" and "data"'),
        ("rules.mlp=[replica]", "splits only the batch"),
        ("model.activation=relu", "Choose from: clamped_swiglu, gelu_tanh, silu."),
        ("model.rope_scaling={kind:ntk,factor:2}", "Choose from: linear, llama3, longrope, "),
        ("model.rope_scaling={kind:yarn,factor:2}", "needs original_context"),
        ("model.rope_scaling={kind:linear,factor:2,beta_fast:3}", "has no beta_fast"),
        ("model.local_rope_theta=10", "without model.sliding_window"),
        ("model.z_loss=-1", "model.z_loss=-1 cannot work"),
        ("mesh=64x64", "at most 128"),
        ("mesh=4x2 batch_size=10", 'the 4 devices of mesh axis "data" (mesh=4x2). Use 8 or 12.'),
        ("mesh=4x2 accumulate=4", "Use 16."),
        ("accumulate=3", "multiple of 3"),
        ("model.kv_heads=3", "Use one of 1, 2, 4"),
        ("model.vocab_size=100", "tokenizer's 256 tokens"),
        ("rules.embed=[model]", "rules.sequence and rules.embed"),
        ("data.path=missing.txt", "missing.txt does not exist"),
        ("data.path=nobody/nothing", "did not load as a Hub data set"),
        ("data.path=empty.txt", "holds no text"),
        ("data.path=binary.txt", "is binary"),
        ("data.path=short.txt", "is too short"),
        ("data.path=broken.jsonl", "broken.jsonl, line 2"),
        ("data.path=short.txt data.split=test", "is local"),
        ("data.sources.a.weight=2", "data.sources.a.path="),
        ("data.tokenizer=./missing", "did not load"),
        ("data.cache_dir=empty.txt", "Set data.cache_dir"),
        ("run_dir=empty.txt", "Set run_dir"),
        ("precision=scalify precision.weights=int8", "Choose from: bfloat16, float16, float32"),
        ("precision=scalify kernels=pallas", "Use kernels=xla"),
        ("init_from=nowhere", "not a run folder"),
    ],
)
def test_one_message_and_exit_2(cli, overrides, message):
    Path("empty.txt").write_text(" \n")
    Path("binary.txt").write_bytes(bytes(range(256)) * 40)
    Path("short.txt").write_text("To be.")
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "c"}\n')
    outcome = cli("train", *SMALL, *overrides.split())
    assert outcome.code == 2
    assert message in outcome.err
    assert outcome.err.startswith("error: ")
    assert outcome.err.count("\n") == 1
    assert not list(Path().glob("runs/*"))


def test_settings_for_text_are_refused_for_images(cli):
    assert "data.val_fraction is for text" in cli("train", "model=mlp", "data.val_fraction=0.1").err
    assert "no effect with the chosen model" in cli("train", "model=mlp", "model.heads=2").err


def test_an_unknown_command_or_flag(cli):
    assert "Did you mean verify?" in cli("verfy").err
    assert cli("prepare", "--jsno").code == 2


def test_verify_says_how_to_install_the_cuda_extra(cli, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    outcome = cli("verify")
    assert (outcome.code, "pip install" in outcome.err) == (2, True)


def test_hydras_habits(cli):
    recipes = "bf16, fp32, fp8, fp8_block, fp8_current, mxfp8, nvfp4, nvfp4_forward, scalify"
    assert f"precision: {recipes}" in cli("train", "--help").out
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/short.yaml").write_text("# @package _global_\nseq_len: 7\n")
    mine = ["--config-dir", "mine", "experiment=short"]
    assert "seq_len: 7" in cli("train", "seed=1", "--cfg", "job", *mine).out
    Path("a.txt").write_text("x" * 99)
    prepared = json.loads(cli("prepare", "data.path=a.txt", "--json", *mine).out)
    assert prepared["sources"][0]["held_out_tokens"] == 8
