"""What lies beside a text model, and weights that are published quantized."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from benchmarks.uncached import float32_logits
from fp8train.inference.source import open_source
from tests.families.made import NESTED, TOKENS, load, logits, make
from tests.pretrained import as_json, edit_json, read_tensors

pytestmark = pytest.mark.usefixtures("reference")

PROCESSOR = "preprocessor_config.json"


def add_tensors(folder, **more):
    path = Path(folder, "model.safetensors")
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | more, path, {"format": "pt"})


def ours(source):
    return float32_logits(open_source(source), len(TOKENS))(TOKENS)


@pytest.mark.parametrize("variant", NESTED)
def test_a_nested_model_comes_back_as_it_came(cli, tmp_path, variant):
    wanted = logits(make(tmp_path / "in", variant, nested=True))
    Path("in", PROCESSOR).write_text('{"size": 28}')
    done = as_json("export", "in", "--out", "out")
    assert done["architecture"].endswith("ForConditionalGeneration")
    assert read_tensors(tmp_path / "out") == read_tensors(tmp_path / "in")
    assert Path("out", PROCESSOR).read_text() == '{"size": 28}'
    np.testing.assert_allclose(logits(load("out", nested=True)), wanted, atol=1e-6)


def test_experts_that_came_together_go_back_together(cli, tmp_path):
    model = make(tmp_path / "in", "qwen3_5_moe", nested=True)
    model.save_pretrained("in", save_original_format=False)
    assert cli("export", "in", "--out", "out").code == 0
    tensors = read_tensors(tmp_path / "out")
    assert tensors == read_tensors(tmp_path / "in")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors


@pytest.mark.slow
def test_a_run_keeps_the_tower_and_hands_it_on(cli, tmp_path, corpus):
    make(tmp_path / "in", "qwen3_5", nested=True)
    add_tensors("in", **{"mtp.fc.weight": np.ones((3, 2), ml_dtypes.bfloat16)})
    before = read_tensors(tmp_path / "in")
    short = [f"data.path={corpus}", "steps=4", "batch_size=4", "seq_len=16", "mesh=1x1"]
    outcome = cli("train", "model.pretrained=in", *short, "optimizer=muon", "run_dir=run")
    assert outcome.code == 0 and "24 of 24 projection matmuls in FP8" in outcome.out
    shutil.rmtree("in")
    assert cli("export", "run", "--out", "out").code == 0
    after = read_tensors(tmp_path / "out")
    same = {name for name in before if before[name] == after[name]}
    assert same == {name for name in before if name.startswith(("mtp.", "model.visual."))}
    wanted = logits(load("out", nested=True))
    assert np.abs(ours("run") - wanted).max() < 1e-4 * np.abs(wanted).max()
    text = json.loads(Path("out/config.json").read_text())["text_config"]
    assert text["eos_token_id"] == 255


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3_5_moe", "gemma4"])
def test_an_export_in_fp8_leaves_the_tower_and_the_gates_wide(cli, tmp_path, variant):
    wanted = logits(make(tmp_path / "in", variant, nested=True))
    assert cli("export", "in", "--out", "out", "--dtype", "fp8").code == 0
    assert open_source("out").rounds_inputs
    assert ('pad_token_id": 0' in Path("out/config.json").read_text()) == (variant == "gemma4")
    errors = np.linalg.norm(logits(load("out", nested=True)) - wanted, axis=-1)
    assert 0.01 < np.median(errors / np.linalg.norm(wanted, axis=-1)) < 0.3


def test_deepseeks_blocks_and_its_layer_for_multi_token_prediction(cli, tmp_path):
    make(tmp_path / "in", "deepseek_v3")
    tensors, meant = safetensors.numpy.load_file("in/model.safetensors"), {}
    tensors["model.layers.2.eh_proj.weight"] = np.float32(np.arange(80).reshape(10, 8))
    tensors["model.layers.2.enorm.weight"] = np.ones(32, ml_dtypes.bfloat16)
    for name in [name for name in tensors if "_proj" in name]:
        values = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        shape = [-(-size // 8) for size in values.shape]
        scales = np.float32(1 + np.arange(np.prod(shape)).reshape(shape))
        spread = np.kron(scales, np.ones((8, 8), "f4"))[: len(values), : values.shape[1]]
        meant[name] = values.astype("f4") * spread
        tensors |= {name: values, f"{name}_scale_inv": scales}
    safetensors.numpy.save_file(tensors, "in/model.safetensors")
    edit_json(
        Path("in/config.json"),
        quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]},
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        num_nextn_predict_layers=1,
    )
    assert cli("export", "in", "--out", "out").code == 0
    found = safetensors.numpy.load_file("out/model.safetensors")
    for name, weight in meant.items():
        np.testing.assert_array_equal(found[name], weight)
    assert found["model.layers.2.enorm.weight"].dtype == ml_dtypes.bfloat16
    config = json.loads(Path("out/config.json").read_text())
    assert config["num_nextn_predict_layers"] == 1
    assert not config.keys() & {"auto_map", "quantization_config"}


def test_mxfp4_is_read_as_transformers_reads_it(reference, cli, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    make(tmp_path / "in", "gpt_oss")
    tensors, meant = safetensors.numpy.load_file("in/model.safetensors"), {}
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(110, 140, size=blocks.shape[:3], dtype=np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(*map(reference.torch.tensor, (blocks, scales)))
    safetensors.numpy.save_file(tensors, "in/model.safetensors")
    edit_json(Path("in/config.json"), quantization_config={"quant_method": "mxfp4"})
    assert cli("export", "in", "--out", "out").code == 0
    found = safetensors.numpy.load_file("out/model.safetensors")
    assert len(meant) == 4
    for name, weight in meant.items():
        np.testing.assert_array_equal(found[name].astype("f4"), weight.float())
