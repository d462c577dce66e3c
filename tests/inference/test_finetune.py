"""The three commands, as a user runs them: fine-tune in FP8 on a mesh, talk, export."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import read_metrics, read_summary, run_command
from tests.pretrained import as_json, write_model

pytestmark = pytest.mark.slow
ANSWERS = {"sky?": "blue", "grass?": "green!", "snow?": "white"}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder that holds the run and its data, and what training printed."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = "".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in ANSWERS.items())
    (folder / "train.jsonl").write_text(rows * 8)
    (folder / "val.jsonl").write_text(rows)
    outcome = run_command(
        *(
            "train",
            "experiment=finetune",
            f"model.pretrained={write_model(folder / 'base', 'qwen2')}",
        ),
        *(f"data.path={folder}/train.jsonl", f"data.val_path={folder}/val.jsonl"),
        *("precision=fp8", "mesh=2x1", "seq_len=64", "batch_size=4", "steps=80", "eval.every=40"),
        *("optimizer.lr=0.02", "eval.prompt=sky?", "eval.sample_tokens=9", f"run_dir={folder}/run"),
    )
    assert outcome.code == 0, outcome.err
    shutil.rmtree(folder / "base")  # A run needs nothing outside its folder.
    return folder, outcome.out


def test_it_says_which_template_it_uses_and_logs_its_samples(tuned):
    folder, out = tuned
    assert "the default chat template" in out and "sample: 'blue'" in out
    assert read_metrics(folder / "run")[-1]["val_loss"] < 0.1
    samples = [json.loads(line) for line in (folder / "run/samples.jsonl").read_text().splitlines()]
    assert [x["step"] for x in samples] == [40, 80] and samples[-1]["text"] == "blue"
    events = EventAccumulator(str(folder / "run/tensorboard/samples")).Reload()
    assert b"blue" in events.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0]


def test_it_answers_and_stops(tuned):
    prompts = [f"--prompt={prompt}" for prompt in ANSWERS]
    outcome = run_command(
        "generate", tuned[0] / "run", "--chat", "--slots=2", "--cache=fp8", *prompts
    )
    assert outcome.out == "> sky?\nblue\n\n> grass?\ngreen!\n\n> snow?\nwhite\n"


def test_eval_gives_the_runs_own_validation_loss(tuned):
    run, data = tuned[0] / "run", tuned[0] / "val.jsonl"
    scored = as_json("eval", run, "--data", data)
    assert scored["tokens"] == sum(len(answer) + 1 for answer in ANSWERS.values())
    assert scored["loss"] == pytest.approx(read_summary(run)["val_loss"], rel=1e-3)


def test_transformers_answers_as_it_does(reference, tuned):
    out = tuned[0] / "out"
    assert as_json("export", tuned[0] / "run", "--out", out)["architecture"] == "Qwen2ForCausalLM"
    tokenizer = reference.tokenizer(out)
    for prompt, answer in ANSWERS.items():
        asked = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        assert reference.greedy(out, ids, 20) == [*answer.encode(), 255]
