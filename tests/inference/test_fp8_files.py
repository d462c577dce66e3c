"""Models in FP8: those that others publish, and our export, against torch and `transformers`."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fp8train.inference.served import quantize_rows
from fp8train.inference.source import open_source
from fp8train.models import quantized
from tests.helpers import prose
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json, edit_json, write_model
from tests.training.conftest import original, tiny  # noqa: F401

E4M3 = ml_dtypes.float8_e4m3fn
TEXT = prose(48)


def compressed(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, **more}
    return quantized.served() | {
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}
    }


# Each one's config, the end of its scales' names, and its block. No block divides a weight.
FORMS = {
    "tensor": (compressed("tensor"), "_scale", None),
    "row": (compressed("channel"), "_scale", (1, 999)),
    "block": (compressed("block", block_structure=[20, 12]), "_scale", (20, 12)),
    "fp8 tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", None),
    "fp8 block": ({"quant_method": "fp8", "weight_block_size": [12, 20]}, "_scale_inv", (12, 20)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 999)),
    "naive": (compressed("channel") | {"format": "naive-quantized"}, "_scale", (1, 999)),
    "underscore": (compressed("tensor") | {"quant_method": "compressed_tensors"}, "_scale", None),
    "modelopt": (
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}},
        "_scale",
        None,
    ),
    "quark": (
        {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}},
        "_scale",
        None,
    ),
}


def publish(folder, form):
    """Quantize a model a block at a time, and return the weights that it then stands for."""
    config, ending, block = FORMS[form]
    path, meant = write_model(folder) / "model.safetensors", {}
    tensors, rng = safetensors.numpy.load_file(path), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        values = (20 * tensors[name].astype(np.float32)).astype(E4M3)
        height, width = block or values.shape
        counts = (math.ceil(values.shape[0] / height), math.ceil(values.shape[1] / width))
        scales, meant[name] = np.float32(rng.uniform(0.02, 0.08, counts)), values.astype(np.float32)
        for (row, column), scale in np.ndenumerate(scales):
            meant[name][row * height :][:height, column * width :][:, :width] *= scale
        tensors |= {name: values, name + ending: scales if block else scales.reshape(())}
        tensors[name.replace("weight", "input_scale")] = np.ones((), np.float32)
    safetensors.numpy.save_file(tensors, path)
    if form == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        key = "compression_config" if form == "underscore" else "quantization_config"
        edit_json(folder / "config.json", **{key: config})
    return tensors, meant


@pytest.mark.parametrize("form", FORMS)
def test_each_scale_multiplies_its_part(cli, tmp_path, form):
    _, meant = publish(tmp_path / "in", form)
    assert cli("export", "in", "--out", "out", "--dtype", "fp32").code == 0
    found = safetensors.numpy.load_file("out/model.safetensors")
    for name, weight in meant.items():
        np.testing.assert_array_equal(found[name], weight)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method=gptq"),
        (compressed("group"), "strategy=group"),
        (compressed("channel", type="int"), "type=int"),
        (compressed("channel", symmetric=False), "symmetric=False"),
        (quantized.served() | {"format": "nvfp4-pack-quantized"}, "format=nvfp4"),
        (quantized.served() | {"format": "mxfp4-pack-quantized"}, "format=mxfp4"),
        (
            quantized.served() | {"transform_config": {"config_groups": {}}},
            "transform_config",
        ),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "as its config.json says"),
        ({"quant_method": "fp8", "weight_block_size": [0, 16]}, "a block's size"),
        (None, "F8_E4M3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_we_do_not_read(cli, tmp_path, config, cause):
    publish(tmp_path / "in", "fp8 block")
    edit_json(tmp_path / "in/config.json", quantization_config=config)
    refused(cli("export", "in", "--out", "out"), cause)
    assert not (tmp_path / "out").exists()


def test_a_weight_with_no_scale(cli, tmp_path):
    tensors, _ = publish(tmp_path / "in", "row")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    safetensors.numpy.save_file(tensors, "in/model.safetensors")
    refused(cli("generate", "in", "--prompt", "a"), "layers.1.mlp.up_proj.weight", "no scale")


@given(st.integers(0, 999), st.floats(-30, 30))
def test_each_row_is_rounded_to_the_nearest_under_its_best_scale(seed, exponent):
    weight = np.float32(np.random.default_rng(seed).normal(size=(4, 9)) * 10**exponent)
    weight[0] = 0
    values, scales = map(np.asarray, quantize_rows(weight))
    assert (scales.astype(ml_dtypes.bfloat16) == scales).all() and (scales > 0).all()
    assert (
        not values[0].astype(float).any() and (np.abs(values[1:].astype(float)).max(1) >= 240).all()
    )
    error = np.abs(values.astype(float) * scales - weight)
    assert (error <= np.maximum(np.abs(weight) / 16, scales / 1024)).all()
    for row, own in zip(weight[1:].astype(float), error[1:], strict=True):
        bits = np.float32(np.abs(row).max() / 448).view(np.uint32)
        filling = float(np.uint32((bits + 0xFFFF) & 0xFFFF0000).view(np.float32))
        plain = (row / filling).astype(E4M3).astype(float) * filling - row
        assert own @ own <= 1.03 * plain @ plain


@pytest.mark.parametrize("architecture", ["qwen2", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_transformers_loads_the_export(reference, cli, tmp_path, architecture):
    import torch
    from safetensors.torch import load_file

    folder = write_model(
        tmp_path / "in", architecture, tie_word_embeddings=False, max_window_layers=0
    )
    (tmp_path / "a.txt").write_text(TEXT)
    loss = as_json("export", folder, "--out", "out", "--dtype", "fp8", "--data", "a.txt")["loss"]
    theirs, (read, _) = load_file("out/model.safetensors"), open_source("out").load(None, False)
    for name, tensor in theirs.items():
        kinds = {"proj.weight": torch.float8_e4m3fn, "weight_scale": torch.float32}
        assert tensor.dtype == next(
            (x for n, x in kinds.items() if name.endswith(n)), torch.bfloat16
        )
    name = "model.layers.1.mlp.down_proj.weight"
    meant = theirs[name].float() * theirs[f"{name}_scale"]
    np.testing.assert_array_equal(read("layers.mlp.down", 1).T, meant)

    tokens = list(TEXT.encode())
    assert loss["wide"] == pytest.approx(reference.loss(folder, tokens), rel=3e-3)
    assert loss["fp8"] == pytest.approx(reference.loss(tmp_path / "out", tokens), rel=1e-2)
    assert len({loss["wide"], loss["fp8_weights"], loss["fp8"]}) == 3
    assert as_json("eval", "out", "--data", "a.txt")["loss"] == loss["fp8"]


@pytest.mark.slow
def test_a_run_is_measured_on_its_held_out_data_and_its_export_trains(cli, tiny, original):  # noqa: F811
    done = as_json("export", original, "--out", "out", "--dtype", "fp8")
    summary = json.loads((original / "summary.json").read_text())
    assert done["loss"]["wide"] == pytest.approx(summary["val_loss"], rel=1e-3)
    assert done["parameters"] == summary["parameters"] and 0 < abs(done["loss"]["shift"]) < 0.01
    plain = [x for x in tiny if not x.startswith("model.")]
    assert cli(*plain, "model.pretrained=out", "steps=1", "run_dir=again").code == 0
    first = json.loads(Path("again/metrics.jsonl").read_text())["loss"]
    assert first == pytest.approx(summary["val_loss"], abs=0.1)


def test_with_no_data_it_says_so_and_bad_data_writes_nothing(cli, tmp_path):
    folder = write_model(tmp_path / "in")
    refused(cli("export", folder, "--out", "out", "--dtype", "fp8", "--data", "no.txt"), "no.txt")
    refused(cli("export", folder, "--out", "out", "--data", "no.txt"), "--dtype fp8")
    assert not (tmp_path / "out").exists()
    outcome = cli("export", folder, "--out", "out", "--dtype", "fp8")
    assert outcome.code == 0 and "--data PATH measures it" in outcome.err
