"""Extending a trained model's context: the choice, the exports, and runs that began without it."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.uncached import float32_logits
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles
from fp8train.inference.export import export
from fp8train.inference.extended_base import outgrown_base, write_base
from fp8train.inference.source import open_source
from fp8train.parallel.devices import local_mesh
from fp8train.runs import settings
from fp8train.runs.base import Base
from fp8train.runs.settings import load_config
from fp8train.training.inputs import open_data
from fp8train.training.objectives import objective_of
from fp8train.training.resolve import resolve
from tests.families.made import TOKENS, load, logits, make
from tests.helpers import ROOT, curve
from tests.inference.test_bad_input import refused
from tests.objectives.made import said
from tests.pretrained import write_model

YARN = "model.rope_scaling={kind:yarn,factor:4,original_context:64}"
SHORT = ["precision=fp32", "batch_size=1", "mesh=1x1", "steps=2", "eval.max_tokens=72"]


@pytest.fixture
def plain(cli, tmp_path):
    """A model with a context of 64, and no scaling."""
    write_model(tmp_path / "plain", "llama2", num_hidden_layers=1)
    return "model.pretrained=plain"


def config_json(folder):
    return json.loads(Path(folder, "config.json").read_text())


def choices(*overrides):
    with pytest.raises(UsageError, match="past the model's context") as refusal:
        load_config(overrides)
    return [shlex.split(line.partition(":")[2])[0] for line in str(refusal.value).splitlines()[1:]]


@pytest.mark.parametrize("command", ["train", "prepare", "plan", "verify", "compare"])
def test_rows_past_the_context_are_refused_before_anything_is_written(cli, plain, command):
    outcome = cli(command, plain, "seq_len=256")
    assert outcome.code == 2 and "context of 64 tokens" in outcome.err and YARN in outcome.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("architecture", ["llama2", "llama3", "gemma3", "yarn"])
def test_each_choice_that_the_refusal_shows_works(tmp_path, architecture):
    asked = [f"model.pretrained={write_model(tmp_path / 'in', architecture)}", "seq_len=200"]
    own = load_config(asked[:1]).model
    short, scaled, slowed, longer = (load_config([*asked, x]) for x in choices(*asked))
    assert (short.seq_len, short.model) == (64, own)
    assert scaled.model.longest == 256 and scaled.model.rope_theta == own.rope_theta
    assert scaled.model.rope_scaling.factor == 4 * getattr(own.rope_scaling, "factor", 1)
    assert slowed.model.rope_theta > 200 / 64 * own.rope_theta
    assert (longer.model.longest, longer.model.ropes) == (200, own.ropes)


def test_half_a_choice_is_none(plain):
    for own in ("model.rope_theta=5e3", "model.rope_scaling={kind:linear,factor:2}"):
        assert "model.context=200" in choices(plain, "seq_len=200", own)
    limited = choices(plain, "seq_len=200", "model.rope_theta=1e6", "model.context=100")
    assert limited == ["seq_len=100", "model.context=200"]


def test_a_length_that_is_left_open_stays_within_the_context(plain):
    rows = [{"messages": [said("user", f"{n}?"), said("assistant", "a" * 300)]} for n in range(9)]
    Path("chats.json").write_text(json.dumps(rows))

    def length(*own):
        return open_data(load_config([plain, "data.path=chats.json", *own]))[0].seq_len

    assert length() == length("seq_len=auto") == 64
    assert length("seq_len=auto", YARN) == 256
    assert length("seq_len=auto", "model.rope_theta=1e6", "model.context=999") == 384


def test_a_parent_that_declares_no_context_grows_with_a_notice(tmp_path, corpus, notices):
    parent = shutil.copytree(ROOT / "tests/fixtures/36fe5a4/muon", tmp_path / "parent")

    def told(*own):
        config = load_config([f"init_from={parent}", f"data.path={corpus}", *own])
        notices.clear()
        resolve(config, local_mesh((1, 1)))
        return any("context grows" in x for x in notices)

    assert not told("seq_len=16") and not told("seq_len=32", "model.rope_theta=1e6")
    assert told("seq_len=32")


def test_a_rope_that_transformers_would_run_otherwise_is_refused(cli, tmp_path):
    folder = write_model(tmp_path / "in", "gemma3")
    outcome = cli("train", f"model.pretrained={folder}", YARN.replace("}", ",truncate:false}"))
    refused(outcome, "could not be exported")


def test_the_reference_of_grpo_has_the_runs_rope(plain):
    config = load_config([plain, YARN, "objective=grpo", "objective.beta=0.1"])
    assert objective_of(config).second_base.model.ropes == config.model.ropes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "nested", "change", "context"),
    [
        ("gemma4", True, "model.rope_scaling={kind:proportional,factor:4,share:0.25}", 512),
        ("qwen3_5", True, YARN, 256),
        ("olmo3", False, "model.rope_scaling={kind:linear,factor:3}", 384),
    ],
)
def test_nested_models_and_two_ropes_load_as_they_were_extended(
    reference, cli, tmp_path, variant, nested, change, context
):
    alike = {kind: {"rope_theta": 50.0} for kind in ("full_attention", "sliding_attention")}
    own = {"rope_parameters": alike} if variant == "olmo3" else {}
    before, source = logits(make(tmp_path / "in", variant, nested=nested, **own)), open_source("in")
    model = load_config(["model.pretrained=in", change, "model.rope_theta=2e6"]).model
    for slides, now, earlier in zip(model.slides, model.ropes, source.model.ropes, strict=True):
        assert (now == earlier) == slides
    wanted = float32_logits(source := replace(source, model=model), len(TOKENS))(TOKENS)
    assert np.abs(wanted - before).max() > 0.01
    export(source, "out", None)
    write_base(Path("base"), ModelFiles("in"), model)
    for theirs in (load(folder, nested=nested) for folder in ("out", "base")):
        np.testing.assert_allclose(logits(theirs), wanted, atol=1e-4)
        assert theirs.config.get_text_config().max_position_embeddings == context


@pytest.mark.slow
def test_each_export_of_an_extended_run_has_its_rope(reference, cli, plain, corpus):
    import peft

    own = [plain, YARN, "model.rope_theta=500", "seq_len=72", "lora.rank=2", "optimizer.lr=0.03"]
    outcome = cli("train", *own, *SHORT, f"data.path={corpus}", "run_dir=run")
    assert outcome.code == 0 and "model.context: 64 -> 256" in outcome.err
    wanted = float32_logits(source := open_source("run"), len(TOKENS))(TOKENS)
    export(source, "wide", None)
    export(source, "narrow", "fp8")
    for _ in range(2):  # The second replaces the first.
        export(source, "adapter", None, adapter=True)
    for theirs in (load("wide"), peft.AutoPeftModelForCausalLM.from_pretrained("adapter").float()):
        np.testing.assert_allclose(logits(theirs), wanted, atol=1e-4)
    for folder in ("wide", "narrow", "adapter/base"):
        config = config_json(folder)  # vLLM takes the context as it stands, even under YaRN.
        assert (config["max_position_embeddings"], config["rope_theta"]) == (256, 500)
        assert config["rope_scaling"]["original_max_position_embeddings"] == 64
    assert open_source("adapter").model.ropes == source.model.ropes
    assert "rope_scaling" not in config_json("plain")
    with pytest.raises(UsageError, match="another RoPE than their base"):
        outgrown_base(Base.named(str(ROOT / "tests/fixtures/36fe5a4/muon")), source.model)
    Path("adapter/base/config.json").write_text("{}")
    refused(cli("export", "run", "--adapter", "--out", "adapter"), "base/config.json")


@pytest.mark.slow
@pytest.mark.usefixtures("shared_programs")
def test_a_run_that_began_past_the_context_goes_on_and_hands_its_length_on(
    cli, plain, corpus, monkeypatch
):
    own = [plain, "seq_len=72", *SHORT, f"data.path={corpus}", "checkpoint.every=1"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(settings, "within_context", lambda config, *_: config)
        assert cli("train", *own, "run_dir=run").code == 0
    shutil.rmtree(shutil.copytree("run", Path("killed")) / "checkpoints/2")
    Path("killed/summary.json").unlink()
    outcome = cli("train", *own, "run_dir=killed")
    assert "resumed at step 1" in outcome.out and curve("killed") == curve("run")
    assert cli("train", *own, "run_dir=new").code == 2

    assert load_config(["init_from=run", "seq_len=16"]).model.context == 72
    for key in ("init_from", "branch_from"):
        ways = choices(f"{key}=run", "seq_len=144")
        assert ways[0] == "seq_len=72"
        assert load_config([f"{key}=run", "seq_len=144", ways[1]]).model.longest == 144
