"""A LoRA run from the command line: resumed, moved, inherited, decoded, exported and refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from fp8train.runs.checkpoint.manifest import read_manifest
from tests.helpers import curve, prose, read_metrics, read_summary, scalars, snapshot
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json, write_model
from tests.training.conftest import original, tiny  # noqa: F401

pytestmark = pytest.mark.usefixtures("shared_programs")
PROMPT = ["--prompt", "the scale", "--max-tokens", 8]


def arrays(run, step=6):
    return read_manifest(run / f"checkpoints/{step}").arrays


def changed_copy(base, folder):
    """The base, with the last bit of one number of its first layer flipped."""
    path = shutil.copytree(base, folder) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["model.layers.0.self_attn.k_proj.weight"].view(np.uint16)[3, 5] ^= 1
    safetensors.numpy.save_file(tensors, path)
    return folder


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("lora.rank=0", "lora.rank=0"),
        ("lora.rank=-4", "lora.rank=-4"),
        ("lora.rank=4 lora.sites=[q,dwon]", "dwon"),
        ("lora.rank=4 lora.sites=[lm_head]", "lm_head"),
        ("lora.rank=4 lora.sites=[]", "empty"),
        ("lora.rank=4 lora.base=int4", "int4"),
        ("lora.alpha=8", "without lora.rank"),
        ("lora.rank=4 precision=mxfp8", "one-byte base"),
        ("lora.rank=4 precision=scalify", "one-byte base"),
        ("lora.rank=4 model=mlp", "model=mlp"),
    ],
)
@pytest.mark.parametrize("command", ["train", "plan"])
def test_bad_settings(cli, command, settings, cause):
    refused(cli(command, *settings.split()), cause)
    assert not Path("runs").exists()


def test_the_plain_form_says_that_it_leaves_fp8(cli):
    outcome = cli(
        "plan",
        "lora.rank=4",
        "lora.base=bf16",
        "precision=fp8",
        "accumulate=1",
        "model.remat=none",
        "--json",
    )
    assert "precision has no effect" in outcome.err
    assert not any("FP8" in part["kind"] for part in json.loads(outcome.out)["parts"])


def test_it_learns_and_its_checkpoint_holds_only_adapters(trained):
    rows, summary, stored = read_metrics(trained), read_summary(trained), arrays(trained)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.3
    size = sum(np.prod(x["shape"]) for x in stored["weights"].values())
    assert size == summary["trainable_parameters"] == 2 * 4 * (2 * 64 + 2 * 48 + 3 * 80)
    assert summary["parameters"] == size + 272 * 32 + 32 + 2 * (64 + 32 * (96 + 3 * 48))
    assert all(".lora_" in name for name in stored["weights"])
    assert len(stored["optimizer"]) == 2 * len(stored["weights"]) + 1
    assert any("mlp.down/weight" in tag for tag in scalars(trained))


def test_a_resume_is_exact_wherever_the_base_lies(cli, adapting, base, trained, interrupted):
    shutil.copytree(base, "moved")
    assert cli(*adapting, "model.pretrained=moved", "steps=6", f"run_dir={interrupted}").code == 0
    assert curve(interrupted) == curve(trained) and arrays(interrupted) == arrays(trained)
    shutil.rmtree("moved")
    refused(cli("generate", interrupted, *PROMPT), "moved", "--base")
    found = (as_json("generate", *x, *PROMPT) for x in ([trained], [interrupted, "--base", base]))
    assert len({str(x["completions"]) for x in found}) == 1


def test_a_changed_base_is_refused(cli, adapting, base, interrupted, tmp_path):
    other, before = changed_copy(base, tmp_path / "other"), snapshot(interrupted)
    cause = "the base has changed: layers.attention.k[0]"
    refused(cli(*adapting, "model.pretrained=other", "steps=6", f"run_dir={interrupted}"), cause)
    refused(cli("export", interrupted, "--out", "out", "--base", other), cause)
    assert snapshot(interrupted) == before and not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    "change", ["lora.rank=8", "lora.rank=null", "lora.alpha=1", "lora.sites=mlp"]
)
def test_other_adapters_do_not_resume(cli, adapting, base, interrupted, change):
    outcome = cli(*adapting, change, f"model.pretrained={base}", f"run_dir={interrupted}")
    assert outcome.code == 2 and change.partition("=")[0] in outcome.err


def test_flags_that_need_adapters(cli, base, trained):
    refused(cli("export", base, "--out", "out", "--adapter"), "lora.rank")
    refused(cli("export", trained, "--out", "out", "--adapter", "--dtype", "fp8"), "Drop one")
    refused(cli("generate", base, "--base", base, *PROMPT), "--base")
    assert not Path("out").exists()


def test_the_export_reports_the_shift_from_the_fp8_base(cli, trained):
    done = as_json("export", trained, "--out", "out")
    loss = done["base_loss"]
    assert loss["trained"] == pytest.approx(read_summary(trained)["val_loss"], rel=1e-5)
    assert 0 < abs(loss["shift"]) < 0.02
    assert as_json("export", trained, "--out", "out", "--adapter")["base_loss"] == loss
    assert {"adapter_config.json", "tokenizer.json"} <= {x.name for x in Path("out").iterdir()}
    assert not Path("out/config.json").exists()


@pytest.mark.slow
def test_the_cache_scores_as_the_trainer_does(cli, trained):
    Path("a.txt").write_text(prose(48))
    flags = ["--data", "a.txt", "--seq-len", 48]
    whole, cached, wide = (
        as_json("eval", trained, *flags, *x)["loss"]
        for x in ([], ["--cache", "bf16"], ["--precision", "bf16"])
    )
    assert cached == pytest.approx(whole, rel=3e-3) and abs(cached - whole) < abs(cached - wide)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen2", ["lora.sites=[k,up,out]", "lora.alpha=3.5"]),
        ("gemma3", ["mesh=2x2"]),
    ],
)
def test_against_peft(reference, cli, adapting, tmp_path, architecture, settings):
    from benchmarks.peft_agreement import agreement

    write_model(tmp_path / "in", architecture)
    wide = ["model.pretrained=in", "precision=fp32", "lora.base=bf16", "optimizer.lr=0.01"]
    assert cli(*adapting, *wide, *settings, "steps=4", "run_dir=run").code == 0
    found = agreement(tmp_path / "run", prose(24), 12, tmp_path)
    assert found["logits"] < 1e-4 and found["the worst matrix's, over its largest element"] < 1e-4
    assert found["adapter's effect on the logits"] > 0.05
    assert found["ours"] == found["PEFT"] == found["merged"]


@pytest.mark.slow
def test_a_run_can_be_the_base_and_adapters_can_be_inherited(cli, tiny, original):  # noqa: F811
    def first_loss(run, *settings):
        outcome = cli(*tiny, *settings, "optimizer.lr=0.01", f"run_dir={run}")
        assert outcome.code == 0, outcome.err
        return read_metrics(run)[0]["loss"]

    shutil.copytree(original, "parent")
    adapted = first_loss("a", "init_from=parent", "lora.rank=2", "steps=4", "eval.prompt=the")
    assert adapted == pytest.approx(first_loss("b", "init_from=parent", "steps=1"), abs=1e-5)
    further = first_loss("c", "init_from=a", "lora.rank=2", "steps=1")
    merged = first_loss("d", "init_from=a", "steps=1")
    assert further == pytest.approx(merged, abs=1e-5) and merged < adapted - 0.01
    first_loss("e", "branch_from=a@2", "lora.rank=2", "steps=4")
    assert arrays(Path("e"), 4) == arrays(Path("a"), 4)
    sample = json.loads(Path("a/samples.jsonl").read_text())["text"]
    assert (
        sample
        == as_json("generate", "a", "--prompt", "the", "--max-tokens", 64)["completions"][0][
            "text"
        ][: len(sample)]
    )
    for settings in (["branch_from=parent", "lora.rank=2"], ["init_from=a", "lora.rank=3"]):
        outcome = cli(*tiny, *settings, "steps=9", "run_dir=f")
        assert outcome.code == 2 and "lora.rank" in outcome.err
    assert cli(*tiny, "init_from=parent@4", "lora.rank=2", "steps=1").code == 0
    assert Path("parent/checkpoints/4/KEEP").exists()
    Path("parent").rename("elsewhere")
    refused(cli("generate", "a", *PROMPT), "parent", "--base")
    first_loss("a", "init_from=elsewhere", "lora.rank=2", "steps=5")


@pytest.mark.slow
def test_compare_has_a_wide_baseline_and_the_report_names_the_rank(cli, adapting, base):
    flags = [f"model.pretrained={base}", "steps=6", "run_dir=pairs", "--seeds", 3, "--json"]
    outcome = cli("compare", *adapting[1:], *flags)
    assert json.loads(outcome.out)["seeds"] == 3
    assert (
        outcome.err.count("projections in FP8") == outcome.err.count("projections in bfloat16") == 3
    )
    assert "LoRA of rank 4" in Path("pairs/report.html").read_text()
