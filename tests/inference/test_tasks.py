"""`eval --tasks`, against what the harness gives `transformers`."""

import json
import sys

import pytest

from tests.pretrained import as_json, write_model

WORDS = ["sky", "sea", "stone", "fire", "rain", "wind", "snow", "sand", "leaf", "moon"]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "right",
    },
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "long"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "greedy",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5},
    },
    "executed": {"output_type": "generate_until", "doc_to_target": "long", "unsafe_code": True},
}


@pytest.mark.slow
def test_the_scores_are_those_of_transformers(cli, needs, reference, tmp_path):
    harness, folder = needs(module="lm_eval"), write_model(tmp_path / "model")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = []
    for n, word in enumerate(WORDS * 2):
        asked = f"{n} {word}?" * (1 + 15 * (n == 3))  # One is longer than the context.
        written = reference.greedy(folder, list(asked.encode())[-59:], 5)
        greedy = reference.tokenizer(folder).decode(written, skip_special_tokens=True)
        options = [x[:3] for x in WORDS[n % 7 :][:3]]
        row = {"asked": asked, "options": options, "right": n % 3, "long": word * (n + 1)}
        rows.append(row | {"greedy": greedy.partition("\n")[0] + "x" * (n % 4 == 0)})
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tasks := tmp_path / "tasks").mkdir()
    common = {"dataset_path": "json", "test_split": "train", "doc_to_text": "asked"}
    common["dataset_kwargs"] = {"data_files": str(tmp_path / "rows.json")}
    for name, own in TASKS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **own}))

    names, flags = list(TASKS)[:3], ["model", "--precision", "fp32", "--include-path", tasks]
    ours = as_json("eval", *flags, "--tasks", ",".join(names))["tasks"]
    model = HFLM(str(folder), dtype="float32", device="cpu")
    manager = TaskManager(include_path=tasks, include_defaults=False)
    theirs = harness.simple_evaluate(model, tasks=names, task_manager=manager)["results"]
    metrics = {"choice": "acc", "whole": "bits_per_byte", "written": "exact_match"}
    for name, metric in metrics.items():
        assert ours[name][metric] == pytest.approx(theirs[name][f"{metric},none"], rel=1e-5)
    assert 0 < ours["choice"]["acc"] < 1 and ours["written"]["exact_match"] == 0.75

    outcome = cli("eval", *flags, "--tasks", "executed")
    assert outcome.code == 2 and "executes what the model writes" in outcome.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "nothing to score"),
        (["--data", "x", "--shots", 0], "--shots has no effect without --tasks"),
        (["--tasks", "x", "--split", "test"], "--split has no effect without --data"),
    ],
)
def test_flags_that_do_nothing_are_refused(cli, flags, cause):
    outcome = cli("eval", "model", *flags)
    assert outcome.code == 2 and cause in outcome.err


def test_a_missing_extra_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    outcome = cli("eval", write_model(tmp_path / "model"), "--tasks", "x")
    assert outcome.code == 2 and "pip install 'fp8train[tasks]'" in outcome.err
