"""Each gets exit code 2 and one message that names the cause. Nothing is lost."""

import http.server
import json
import threading
from hashlib import sha1

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from fp8train.data.text_format import TextFormat
from fp8train.data.tokenizer import load_tokenizer
from fp8train.runs.origin import fingerprint
from fp8train.runs.settings import load_config
from tests.helpers import ROOT, snapshot
from tests.pretrained import CHATML, edit_json, read_tensors, write_model

SHARD = "model-00002-of-00002.safetensors"


def refused(outcome, *causes):
    assert (outcome.code, outcome.out) == (2, ""), outcome.err
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
    assert all(cause in outcome.err for cause in causes), outcome.err


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", shards=2)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": {"full_attention": {"rope_type": "default"}}}, "every layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"hidden_size": "wide"}, "hidden_size=wide"),
        ({"hidden_size": "32"}, 'hidden_size="32"'),
        ({"num_hidden_layers": 2**30}, "from 1 to 4,096"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"intermediate_size": 64}, "(32, 48)"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_we_would_not_run_exactly(cli, model, tmp_path, changed, cause):
    edit_json(model / "config.json", **changed)
    refused(cli("export", model, "--out", "out"), cause)
    refused(cli("train", f"model.pretrained={model}"), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation=relu"),
        (
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
            "sliding layers",
        ),
        ({"rope_parameters": {"rope_type": "default"}}, "rope_parameters.rope_type"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "factor"),
        (
            {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]},
            "Gemma3ForCausalLM",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gemma_that_we_would_not_run_exactly(cli, tmp_path, changed, cause):
    edit_json(write_model(tmp_path / "model", "gemma3") / "config.json", **changed)
    refused(cli("export", "model", "--out", "out"), cause)


def test_a_tokenizer_larger_than_the_embedding(cli, tmp_path):
    model = write_model(tmp_path / "model", vocab_size=200)
    refused(cli("generate", model, "--prompt", "a"), "256 tokens", "only 200 rows")
    refused(cli("train", f"model.pretrained={model}"), "256 tokens", "only 200 rows")


def add_tensor(folder, name, array):
    tensors = safetensors.numpy.load_file(folder / SHARD)
    safetensors.numpy.save_file(tensors | {name: array}, folder / SHARD)


def pickle_only(folder):
    for path in list(folder.glob("model*")):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x04.")


INDEX = "model.safetensors.index.json"
DAMAGE = {
    f"lacks the shard {SHARD}": lambda m: (m / SHARD).unlink(),
    f"{SHARD} is cut short": lambda m: (m / SHARD).write_bytes((m / SHARD).read_bytes()[:-9]),
    "git lfs pull": lambda m: (m / SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
    "only as a pickle": pickle_only,
    "files beside it": lambda m: edit_json(m / INDEX, weight_map={"a": f"../model/{SHARD}"}),
    "stored as I8": lambda m: add_tensor(m, "model.norm.weight", np.ones(32, np.int8)),
    "no config.json": lambda m: (m / "config.json").unlink(),
    "config.json: Expecting": lambda m: (m / "config.json").write_text("{"),
    "no tokenizer.json": lambda m: (m / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model(cli, model, cause):
    DAMAGE[cause](model)
    refused(cli("generate", model, "--prompt", "a"), cause)
    refused(cli("train", f"model.pretrained={model}"), cause)


@pytest.fixture
def hub(model, monkeypatch, tmp_path):
    """A stand-in for the Hub on a loopback port. It has "org/open" and "org/gated"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, path = self.path.split("/")[2], model / self.path.split("/")[-1]
            revision = self.path.split("/")[-2]
            old = revision in ("v1", "b" * 40)
            path = model.with_name("v1") / path.name if old else path
            missing = None if path.is_file() else (404, "EntryNotFound")
            missing = (404, "RevisionNotFound") if revision == "v9" else missing
            fault = {"open": missing, "gated": (401, "GatedRepo")}.get(name, (401, "RepoNotFound"))
            if path.name == "chat_template.jinja" and self.server.outages:
                self.server.outages, fault = self.server.outages - 1, (503, "Down")
            body = b"" if fault else path.read_bytes()
            self.send_response(fault[0] if fault else 200)
            headers = {
                "X-Repo-Commit": "ab"[old] * 40,
                "ETag": sha1(body).hexdigest(),
                "Content-Length": len(body),
            }
            for key, value in (headers | ({"X-Error-Code": fault[1]} if fault else {})).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.outages = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
    }
    for key, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, key, value)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_the_hub_and_its_absence(cli, hub, model, tmp_path):
    refused(cli("export", "org/gated", "--out", "out"), "gated model", "HF_TOKEN")
    refused(cli("export", "org/typo", "--out", "out"), "no such model")
    assert cli("export", "org/open", "--out", "out").code == 0
    assert read_tensors(tmp_path / "out") == read_tensors(model)

    hub.shutdown()
    hub.server_close()
    assert cli("export", "org/open", "--out", "again").code == 0
    refused(cli("train", "model.pretrained=org/other"), "the Hub was not reached")


@pytest.mark.parametrize("outages", [2, 99])
def test_an_error_of_the_hub_is_never_taken_for_an_absent_file(cli, hub, model, tmp_path, outages):
    (model / "chat_template.jinja").write_text(CHATML)
    hub.outages = outages
    outcome = cli("export", "org/open", "--out", "out")
    if hub.outages:
        assert outcome.code == 1 and "HTTP 503" in outcome.err and not (tmp_path / "out").exists()
    else:
        assert (tmp_path / "out/chat_template.jinja").read_text() == CHATML
    assert bool(hub.outages) == (outages == 99)


def test_a_revision_gives_the_config_the_tokenizer_and_the_weights(cli, hub, model, tmp_path):
    old = write_model(tmp_path / "v1", "qwen3")
    edit_json(old / "tokenizer_config.json", model_max_length=77)
    config = load_config(["model.pretrained=org/open", "model.revision=v1"])
    assert (config.model.family, config.model.pretrained) == ("qwen3", "org/open")
    assert load_tokenizer(config.data.tokenizer).settings["model_max_length"] == 77
    assert fingerprint(config) == fingerprint(load_config([f"model.pretrained={old}"]))
    assert load_config(["model.pretrained=org/open"]).model.family == "llama"
    assert cli("export", "org/open@v1", "--out", "out").code == 0
    assert read_tensors(tmp_path / "out") == read_tensors(old)
    refused(cli("train", "model.pretrained=org/open", "model.revision=v9"), "no revision v9")
    refused(cli("train", f"model.pretrained={model}", "model.revision=v1"), "is local")
    refused(cli("train", "model.revision=v1"), "without model.pretrained")


def test_a_pickle_on_the_hub_is_not_even_fetched(cli, hub, model, tmp_path):
    pickle_only(model)
    refused(cli("export", "org/open", "--out", "out"), "only as a pickle")
    assert not list(tmp_path.glob("hub/**/pytorch_model.bin"))


RUN = ROOT / "tests/fixtures/format_1/run"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "model", "--prompt", "a", "--prompt", "b" * 65], "prompt 2 is 65 tokens"),
        (["generate", "model"], "no prompt"),
        (["generate", "model", "--prompts", "absent.txt"], "absent.txt"),
        (["generate", "model", "--prompt", "a", "--top-p", "1.5"], "--top-p=1.5"),
        (["generate", "model", "--prompt", "a", "--temperature", "nan"], "--temperature=nan"),
        (["generate", "model", "--prompt", "a", "--max-tokens", "0"], "--max-tokens=0"),
        (["generate", "model", "--prompt", "a", "--precision", "fp9"], "fp9"),
        (["generate", "model", "--prompt", "a", "--mesh", "2"], "DATAxMODEL"),
        (["generate", "org/name", "--prompt", "a"], "HF_HUB_OFFLINE"),
        (["generate", "./absent", "--prompt", "a"], "no folder ./absent"),
        (["eval", "model", "--data", "absent.txt"], "absent.txt"),
        (["export", "model/config.json", "--out", "out"], "is a file"),
        (["export", "model", "--out", "out", "--step", "1"], "not a run"),
        (["export", RUN, "--out", "out", "--step", "9"], "Choose from: 4"),
        (["export", "model", "--out", "model"], "would be lost"),
        (["export", "model", "--out", "model/config.json"], "is a file"),
        (["train", "model.pretrained=model", "model.layers=7"], "brings its own, 2"),
        (["train", "model.pretrained=model", "model.layers=4"], "own, 2"),  # as model=tiny has
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(cli, model, tmp_path, arguments, cause):
    before = snapshot(tmp_path)
    refused(cli(*arguments), cause)
    assert snapshot(tmp_path) == before


def test_export_replaces_only_an_export_that_nobody_touched(cli, model, tmp_path):
    assert cli("export", model, "--out", "out").code == 0
    assert cli("export", model, "--out", "out", "--dtype", "float32").code == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"
    edit_json(tmp_path / "out/generation_config.json", temperature=0.3)
    before = snapshot(tmp_path)
    refused(cli("export", model, "--out", "out"), "generation_config.json")
    assert snapshot(tmp_path) == before


def test_an_export_that_fails_leaves_the_earlier_one_and_no_litter(
    cli, model, tmp_path, monkeypatch
):
    def full_disk(*_, **how):
        raise OSError(28, "No space left on device")

    assert cli("export", model, "--out", "out").code == 0
    before = snapshot(tmp_path)
    monkeypatch.setattr(TextFormat, "write", full_disk)
    for out in ("out", "new"):
        assert cli("export", model, "--out", out, "--dtype", "float32").code == 1
    assert snapshot(tmp_path) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
