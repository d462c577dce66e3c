"""`eval` and `generate` compute what training does, in each recipe and under per-layer rules."""

from dataclasses import replace

import pytest

from fp8train.config.data import DataConfig
from fp8train.decoding.scheduler import Request, decode
from fp8train.inference import score
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source
from fp8train.kernels.lowering import Lowering
from tests.helpers import SMALL, prose, read_summary, run_command
from tests.pretrained import as_json, write_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_programs")]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(prose(65))
    return tmp_path / "a.txt"


def total(batches):
    return sum(summed for summed, _ in batches)


def test_the_decoder_rounds_just_what_the_rules_say(tmp_path, text):
    """A tile's scale depends on no other token, so in float32 the cache changes nothing."""
    source = open_source(str(write_model(tmp_path / "model", "llama_biased")))
    rows, length = score.open_rows(source, DataConfig(str(text)), 32)
    mx, block = ({"recipe": name, "dtype": "float32"} for name in ("mx", "block"))
    rules = [
        {"layers": 0, "sites": ["attention"], "precision": mx},
        {"layers": 1, "sites": ["down"], "precision": block},
    ]
    section = {"recipe": "wide", "dtype": "float32", "per_layer": rules}
    runner = Runner(replace(source, trained_in=section))

    in_rows = total(score.score_rows(runner, rows, length))
    cached = total(score.score_through_cache(runner, rows, length, None))
    exact = total(score.score_rows(Runner(source, "fp32"), rows, length))
    assert cached == pytest.approx(in_rows, rel=1e-5)
    assert exact != pytest.approx(in_rows, rel=1e-4)


def test_a_run_with_rules_keeps_its_recipes_and_scales(tmp_path, corpus, text):
    """Its own recipe has no state, one layer's has, and one site is wide in every layer."""
    rules = "[{layers:1,precision:fp8},{sites:[qkv],precision:bf16}]"
    run = tmp_path / "run"
    outcome = run_command(
        *("train", *SMALL, "precision=fp8_current", f"precision.per_layer={rules}", "mesh=1x1"),
        *(f"data.path={corpus}", f"data.val_path={text}", "steps=4", f"run_dir={run}"),
    )
    assert outcome.code == 0, outcome.err
    # Training also scores the end token that follows the text.
    (tmp_path / "a.jsonl").write_text(f'{{"text": {prose(65)!r}}}'.replace("'", '"'))
    scored, cached, wide = (
        as_json("eval", run, "--data", tmp_path / "a.jsonl", *flags)["loss"]
        for flags in ([], ["--cache", "bf16"], ["--precision", "bf16"])
    )
    assert scored == pytest.approx(read_summary(run)["val_loss"], rel=1e-5) != wide
    assert cached == pytest.approx(scored, rel=5e-3)


def test_weights_laid_out_for_fp8_gemms_give_the_same_losses(tmp_path, text, monkeypatch):
    """A CPU can multiply real float8 arrays, slowly."""
    section = {"recipe": "current", "dtype": "float32"}
    source = replace(open_source(str(write_model(tmp_path / "model"))), trained_in=section)
    rows, length = score.open_rows(source, DataConfig(str(text)), 16)
    emulated = total(score.score_through_cache(Runner(source), rows, length, None))
    monkeypatch.setattr(Lowering, "for_device", lambda device: Lowering.NATIVE)
    native = total(score.score_through_cache(Runner(source), rows, length, None))
    assert native == pytest.approx(emulated, rel=1e-5)


def test_scalify_scores_alike_in_rows_and_through_the_cache(tmp_path, text):
    command = ("eval", write_model(tmp_path / "model"), "--data", text, "--precision")
    exact = as_json(*command, "fp32")["loss"]
    for flags in ([], ["--cache", "bf16"]):
        loss = as_json(*command, "scalify", *flags)["loss"]
        assert 1e-3 < abs(loss / exact - 1) < 0.02  # bfloat16 moves it by less.


def test_an_nvfp4_run_scores_and_decodes_in_its_own_recipe(tmp_path, corpus, text):
    run, sizes = tmp_path / "run", ["model.layers=2", "precision.wide_share=0.5", "mesh=1x1"]
    outcome = run_command(
        *("train", *SMALL, "precision=nvfp4", *sizes, f"data.path={corpus}"),
        *("steps=4", f"run_dir={run}"),
    )
    assert outcome.code == 0, outcome.err
    scored, cached, wide = (
        as_json("eval", run, "--data", text, *flags)["loss"]
        for flags in ([], ["--cache", "bf16"], ["--precision", "bf16"])
    )
    # In bfloat16, the cache alone moves the loss by 3e-6 of it.
    assert all(1e-4 < abs(loss / wide - 1) < 0.02 for loss in (scored, cached))
    made = as_json("generate", run, "--prompt", "The", "--max-tokens", "5", "--ignore-eos")
    assert len(made["completions"][0]["tokens"]) == 5


@pytest.fixture(scope="module")
def trained(request, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    settings = [*SMALL, f"model={request.param}", "precision=fp32", "mesh=1x1", "steps=1"]
    assert run_command("train", *settings, f"data.path={corpus}", f"run_dir={run}").code == 0
    return open_source(str(run))


@pytest.mark.parametrize(
    ("trained", "precision"),
    [
        *(("tiny", x) for x in ("fp8", "fp8_current", "nvfp4", "scalify")),
        ("tiny_moe", "fp8_current"),
    ],
    indirect=["trained"],
)
def test_an_answer_does_not_depend_on_its_neighbours(trained, precision):
    engine, weights = Runner(trained, precision).engine(3, 16, None)

    def losses(*others):
        texts = [list(text.encode()) for text in ("the tensor", *others)]
        requests = [Request(ids[:2], len(ids) - 2, forced=ids[2:]) for ids in texts]
        list(decode(engine, weights, requests))
        return requests[0].losses

    assert losses() == losses("ZZZ#ZZ!ZZZ", "0123456789") == losses("eight bits")
