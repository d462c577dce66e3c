"""Models in NVFP4, ours and others', against NumPy, compressed-tensors and `transformers`."""

import json
import operator
from dataclasses import replace
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from fp8train.config.data import DataConfig
from fp8train.hub import ModelFiles
from fp8train.inference import score
from fp8train.inference.export import export
from fp8train.inference.runner import Runner
from fp8train.inference.served import round_blocks
from fp8train.inference.source import open_source
from fp8train.models.hub_tensors import tensors
from fp8train.models.weight_files import WeightFiles, entries
from tests.families import made
from tests.helpers import prose, read_metrics, read_summary
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json, edit_json, write_model

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
GRID = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TEXT = prose(48)
NVFP4 = ["--out", "out", "--dtype", "nvfp4"]
ONE_STEP = ["train", "model.pretrained=in", "steps=1", "batch_size=4", "seq_len=16", "mesh=1x1"]
ONE_STEP += ["optimizer.warmup_steps=0", "diagnostics.every=0", "run_dir=run"]
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FP4 |= {"symmetric": True, "dynamic": False, "scale_dtype": "torch.float8_e4m3fn"}


def stored(folder):
    return {name: entry.read() for name, entry in entries(ModelFiles(str(folder))).items()}


def meant(files, module):
    """The weight that a module's tensors stand for, by the format's definition."""
    packed = files[f"{module}.weight_packed"]
    values = GRID[np.stack([packed % 16, packed // 16], axis=-1).reshape(len(packed), -1)]
    scales = np.float32(files[f"{module}.weight_scale"]) / files[f"{module}.weight_global_scale"]
    return values * scales.repeat(16, axis=1)


def rounded(x, global_scale, top=6):
    """Each block of 16 after a trip through NVFP4, with its largest value at `top`."""
    blocks = np.float32(x).reshape(-1, 16)
    scales = np.abs(blocks).max(1, keepdims=True) / np.float32(top) * global_scale
    steps = np.float32(np.minimum(scales, 448).astype(E4M3)) / global_scale
    return np.float32(np.clip(blocks / steps, -6, 6).astype(E2M1)) * steps


def publish(folder, inputs=True, overall=3210.9, ignore=("model.layers.0.mlp.down_proj",)):
    """Write a model as llm-compressor would, whose global scales are any numbers."""
    path, rng = write_model(folder) / "model.safetensors", np.random.default_rng(0)
    files = safetensors.numpy.load_file(path)
    for module in {x.removesuffix(".weight") for x in files if "proj" in x} - {*ignore}:
        rows, width = files.pop(f"{module}.weight").shape
        files[f"{module}.weight_packed"] = rng.integers(0, 256, (rows, width // 2), np.uint8)
        files[f"{module}.weight_scale"] = rng.uniform(100, 448, (rows, width // 16)).astype(E4M3)
        files[f"{module}.weight_global_scale"] = np.float32([overall])
        if inputs:  # It clips what is above 2.
            files[f"{module}.input_global_scale"] = np.float32([1344.7])
    safetensors.numpy.save_file(files, path, metadata={"format": "pt"})
    group = {"targets": ["Linear"], "weights": FP4, "format": "nvfp4-pack-quantized"}
    group["input_activations"] = FP4 | {"dynamic": "local"} if inputs else None
    config = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    config |= {"config_groups": {"group_0": group}, "ignore": ["lm_head", *ignore]}
    config["quantization_status"] = "compressed"
    edit_json(folder / "config.json", quantization_config=config)
    return files


@pytest.mark.parametrize("inputs", [True, False])
def test_an_import_has_the_weights_and_the_input_scales_of_its_files(tmp_path, inputs):
    files, source = publish(tmp_path / "in", inputs), open_source(str(tmp_path / "in"))
    weights = WeightFiles(ModelFiles(str(tmp_path / "in")))
    for module in (x.removesuffix(".weight_packed") for x in files if x.endswith("_packed")):
        np.testing.assert_array_equal(weights.read(f"{module}.weight"), meant(files, module))
    read, scales = Runner(source).load()
    assert (files["model.layers.0.mlp.down_proj.weight"] == read("layers.mlp.down", 0).T).all()
    if inputs:
        assert scales["layers.mlp.down.scales.nvfp4"].tolist() == [0, np.float32(1344.7)]
    assert bool(scales) == inputs


def test_a_model_may_mix_fp8_and_nvfp4(tmp_path):
    files, down = publish(folder := tmp_path / "in"), "model.layers.0.mlp.down_proj.weight"
    files |= {down: files[down].astype(E4M3), f"{down}_scale": np.full((32, 1), 3, np.float32)}
    safetensors.numpy.save_file(files, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    group = {"weights": fp8, "input_activations": fp8 | {"strategy": "token", "dynamic": True}}
    config["config_groups"]["group_1"] = group | {"format": "float-quantized"}
    edit_json(folder / "config.json", quantization_config=config | {"format": "mixed-precision"})
    read, scales = Runner(open_source(str(folder))).load()
    np.testing.assert_array_equal(read("layers.mlp.down", 0).T, 3 * np.float32(files[down]))
    assert scales["layers.mlp.down.scales.fp8"].tolist() == [1, 0]
    assert scales["layers.mlp.down.scales.nvfp4"].tolist() == [0, np.float32(1344.7)]


@pytest.mark.parametrize(
    ("end", "value", "cause"),
    [
        ("weight_scale", None, "not in NVFP4's form"),
        ("weight_scale", np.ones((48, 1), E4M3), "not in NVFP4's form"),
        ("weight_global_scale", None, "not in NVFP4's form"),
        ("weight_global_scale", np.float32([0]), "one finite number above 0"),
        ("input_global_scale", np.float32([np.nan]), "one finite number above 0"),
        ("input_global_scale", None, "no input_global_scale"),
    ],
)
def test_a_damaged_module_is_named(cli, tmp_path, end, value, cause):
    files = publish(tmp_path / "in") | {f"model.layers.1.mlp.up_proj.{end}": value}
    files = {name: x for name, x in files.items() if x is not None}
    safetensors.numpy.save_file(files, "in/model.safetensors")
    refused(cli("generate", "in", "--prompt", "a"), "layers.1.mlp.up_proj", cause)


@pytest.mark.parametrize("global_scale", [256.0, 1344.7])
def test_inputs_are_rounded_under_a_fixed_scale(global_scale):
    x, scale = np.float32(np.random.default_rng(0).normal(size=(5, 32))), np.float32(global_scale)
    found = round_blocks(x, 1, scale)
    np.testing.assert_allclose(found, rounded(x, scale).reshape(x.shape), rtol=1e-6)


def test_with_no_data_it_writes_weights_alone_and_an_odd_width_stays_wide(cli, tmp_path):
    before = stored(write_model(tmp_path / "in", intermediate_size=40))
    outcome = cli("export", "in", *NVFP4)
    assert outcome.code == 0 and "only the weights are in NVFP4" in outcome.err
    assert outcome.err.count("mlp.down stays in bfloat16: 16 does not divide") == 1
    assert "mlp.down in layers 0-1" in outcome.out
    assert "objective=distill precision=nvfp4_forward model.pretrained=in" in outcome.out
    files, config = stored("out"), json.loads(Path("out/config.json").read_text())
    config, downs = config["quantization_config"], [x for x in before if "down" in x]
    assert config["config_groups"]["group_0"]["input_activations"] is None
    assert config["ignore"] == ["lm_head", *sorted(x.removesuffix(".weight") for x in downs)]
    assert all((files[x] == before[x]).all() for x in downs)
    assert not any("input_global" in name for name in files)

    for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        modules = [f"model.layers.1.{name}_proj" for name in fused]
        wide = np.float32(np.concatenate([before[f"{x}.weight"] for x in modules]))
        scale = np.float32(2 ** np.floor(np.log2(448 * 4 / np.abs(wide).max())))
        assert {files[f"{x}.weight_global_scale"].item() for x in modules} == {scale}
        found = np.concatenate([meant(files, x) for x in modules]).reshape(-1, 16)
        six, four = (rounded(wide, scale, top) for top in (6, 4))
        errors = [np.square(x - wide.reshape(-1, 16)).sum(1, keepdims=True) for x in (six, four)]
        np.testing.assert_array_equal(found, np.where(errors[1] < errors[0], four, six))


def their_loss(folder, tokens):
    """The loss in `transformers`, in float32: in bfloat16, too many inputs round another way."""
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        model(ids := torch.tensor([tokens]))  # The first call unpacks the weights, to bfloat16.
        return float(torch.nn.Module.float(model)(ids, labels=ids).loss)


@pytest.mark.slow
def test_transformers_has_the_exports_weights_ranges_and_loss(reference, cli, tmp_path):
    import torch
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file

    folder, tokens = write_model(tmp_path / "in"), list(TEXT.encode())
    Path("a.txt").write_text(TEXT)
    done = as_json("export", "in", *NVFP4, "--data", "a.txt", "--max-shift", 1)
    assert done["parameters"] == sum(x.size for x in stored("in").values())
    loss, files = done["loss"], load_file("out/model.safetensors")
    assert len({loss["wide"], loss["nvfp4_weights"], loss["nvfp4"]}) == 3
    assert as_json("eval", "out", "--data", "a.txt")["loss"] == loss["nvfp4"]
    exact = as_json("eval", "out", "--data", "a.txt", "--precision", "fp32")["loss"]
    assert exact == pytest.approx(their_loss("out", tokens), rel=1e-4)

    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    model, peaks, ours = reference.model(folder), {}, WeightFiles(ModelFiles("out"))
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({name: x}))
    model(torch.tensor([tokens]))
    for module in (name for name in peaks if name.endswith("proj")):
        own = {n.rpartition(".")[2]: x for n, x in files.items() if n.startswith(module)}
        theirs = NVFP4PackedCompressor.decompress(own, scheme)["weight"]
        np.testing.assert_array_equal(theirs.float(), ours.read(f"{module}.weight"))
        filled = peaks[module][0].abs().max() * own["input_global_scale"] / (448 * 6)
        assert 0.43 < filled < 1.02  # a power of two, from an amax that is rounded up


@pytest.mark.slow
def test_an_import_scores_as_in_transformers_and_so_does_its_decoder(reference, cli):
    publish(Path("in"), overall=4096)  # `transformers` rounds the weights to bfloat16.
    Path("a.txt").write_text(TEXT)
    source, theirs = open_source("in"), their_loss("in", list(TEXT.encode()))
    runner, (rows, length) = Runner(source, "fp32"), score.open_rows(source, DataConfig("a.txt"))
    whole = score.score_rows(runner, rows, length)
    for ((total, tokens),) in (whole, score.score_through_cache(runner, rows, length, None)):
        assert total / tokens == pytest.approx(theirs, rel=1e-4)


def matrices(source):
    """What `Linear.matrix` gives in the run's own recipe, under Hugging Face's names."""
    runner = Runner(source)
    skeleton, weights, scales = runner.whole_model(runner.blueprint)

    @jax.jit
    def by_part(arrays):
        found = {}
        for layer, template in enumerate(skeleton.stack.templates):
            block = template({name: arrays[name][layer] for name in template.variables})
            for path in template.linears:
                matrix = operator.attrgetter(path.removeprefix("layers."))(block).matrix()
                parts = skeleton.parameters[f"{path}.kernel"].of_one_layer.split(matrix)
                found |= {(part, layer): x for part, x in parts.items()}
        return found

    probes = {f"{path}.probe": x for path, x in skeleton.probes().items()}
    found = jax.device_get(by_part(weights | scales | probes))
    wanted = (x for x in tensors(source.model) if x.is_projection)
    return {x.name: x.theirs([found[part.name, x.layer] for part in x.parts]) for x in wanted}


@pytest.mark.slow
def test_a_run_exports_the_weights_of_its_forward_pass_under_each_layers_recipe(tmp_path):
    folder = write_model(tmp_path / "in", dtype=np.float32)
    plain = {"recipe": "nvfp4_forward", "four_over_six": False}
    rules = [{"layers": 0, "sites": ["out"], "precision": "bf16"}]
    rules += [{"layers": 0, "sites": ["down"], "precision": plain}]
    section = {"recipe": "nvfp4_forward", "wide_share": 0.5, "per_layer": rules}
    source = replace(open_source(str(folder)), trained_in=section)
    done = export(source, str(tmp_path / "out"), "nvfp4")
    assert {x["site"]: x["layers"] for x in done["wide_sites"] if x["reason"] == "trained"} == {
        "attention.out": [0, 1],
        **dict.fromkeys(("attention.qkv", "mlp.gate_up", "mlp.down"), [1]),  # noqa: RUF024
    }
    files = WeightFiles(ModelFiles(done["out"]))
    for name, matrix in matrices(source).items():
        np.testing.assert_array_equal(np.float32(files.read(name)), matrix)


@pytest.mark.slow
def test_an_import_takes_adapters(cli, corpus):
    files, own = publish(Path("in")), ["lora.rank=2", "lora.sites=[down]", "precision=bf16"]
    assert cli(*ONE_STEP, *own, f"data.path={corpus}").code == 0
    assert cli("export", "run", "--out", "out").code == 0
    merged = stored("out")
    for module in ("model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"):
        assert np.array_equal(merged[f"{module}.weight"], meant(files, module)) == ("up" in module)


@pytest.mark.slow
def test_a_model_distills_from_its_wide_weights_and_is_served_as_it_trained(cli, corpus):
    write_model(Path("in"), num_hidden_layers=1)
    own = ["objective=distill", "precision=nvfp4_forward", f"data.path={corpus}"]
    assert cli(*ONE_STEP, *own).code == 0
    assert 0 < read_metrics("run")[0]["loss"] < 1  # Only the rounding parts it from its teacher.
    done = as_json("export", "run", *NVFP4)
    assert done["quantized_inputs"] and not done["wide_sites"] and not done["advice"]
    loss, trained = done["loss"], read_summary("run")["val_loss"]
    assert (loss["trained"], loss["nvfp4"]) == pytest.approx((trained, trained), rel=1e-3)
    assert loss["shift"] == pytest.approx(loss["inputs_shift"]) and loss["shift"] != 0


@pytest.mark.slow
def test_each_expert_is_rounded_and_a_layers_experts_share_their_input_scales(reference, cli):
    made.make(Path("in"), "glm4_moe", moe_intermediate_size=16)
    Path("a.txt").write_text(TEXT)
    outcome = cli("export", "in", *NVFP4, "--data", "a.txt", "--max-shift", 1)
    assert outcome.code == 0 and "ignores the global scales of experts" in outcome.err
    files, before = stored("out"), stored("in")
    modules = [f"model.layers.0.mlp.experts.{n}.down_proj" for n in range(8)]
    assert len({files[f"{x}.input_global_scale"].item() for x in modules}) == 1
    for module in modules:
        wide = before[f"{module}.weight"]
        assert np.linalg.norm(meant(files, module) - wide) < 0.12 * np.linalg.norm(wide)
