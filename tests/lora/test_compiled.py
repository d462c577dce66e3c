"""LoRA at full size, read from compiles for GPUs."""

import jax
import pytest

from fp8train.parallel.memory import peak_bytes
from fp8train.runs.settings import load_config
from fp8train.tools.verify.report import compile_step
from fp8train.training.inputs import without_data
from tests.pretrained import as_json

pytestmark = [pytest.mark.usefixtures("cuda_extra"), pytest.mark.slow]


def test_llama_8b_fits_an_l4_with_every_base_matmul_in_fp8(cli, step_alone):
    settings = ["model=llama_8b", "hardware=l4", "lora.rank=16"]
    settings += ["batch_size=1", "seq_len=2048", "model.remat=full"]
    report = as_json("verify", *settings)
    assert report["fits"] and report["peak_bytes"] <= 15e9
    of_base = [
        m
        for m in report["matmuls"]
        if m["site"].startswith(("attention.qkv", "attention.out", "mlp"))
    ]
    assert not any("reason" in m for m in of_base) and len({m["site"] for m in of_base}) == 4
    assert {m["pass"] for m in of_base} == {"forward", "recompute", "input_grad"}
    planned = as_json("plan", *settings)["candidates"][0]["peak_bytes"]
    assert planned == pytest.approx(report["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        "unroll=true",
        "unroll=false accumulate=2 batch_size=2 model.sliding_window=8 "
        "model.full_attention_layers=[2]",
    ],
)
def test_no_second_copy_of_the_base_is_kept(settings):
    """With so few tokens, the step's temporaries are about one layer's weights."""
    small = ["model=llama_8b", "model.layers=6", "model.vocab_size=256", "lora.rank=16"]
    small += ["kernels=xla", "batch_size=1", "seq_len=16", "model.remat=none"]
    program, step = compile_step(without_data(load_config([*small, *settings.split()])))
    base = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(program.state_shapes.base))
    assert peak_bytes(step) < 1.5 * base


def test_on_a_mesh_the_base_crosses_once_a_pass_in_one_byte(cli, step_alone):
    settings = ["model=llama_8b", "model.layers=2", "model.remat=none", "mesh=2x2", "kernels=xla"]
    report = as_json("verify", *settings, "lora.rank=16")
    gathered = {
        c["dtype"]: c["bytes"] for c in report["collectives"] if c["carries"] == "block weights"
    }
    assert gathered["f8e4m3fn"] == 2 * 4096 * (6144 + 4096 + 3 * 14336)
    assert gathered["bf16"] < 0.02 * gathered["f8e4m3fn"]
