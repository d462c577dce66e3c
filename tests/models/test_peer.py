"""The PyTorch step that `gpu_report` times is the same model as ours."""

import importlib

import numpy as np
import pytest

from tests.helpers import batch_for, small_program


def test_it_gives_our_loss(reference):
    torch, peer = map(importlib.import_module, ("torch", "benchmarks.torch_step"))
    program = small_program("precision=fp32", "model.kv_heads=2")
    rng, config = np.random.default_rng(0), program.config
    shapes = program.skeleton.weight_shapes
    weights = {name: np.float32(0.3 * rng.normal(size=x.shape)) for name, x in shapes.items()}
    theirs = {
        "embedding.weight": weights["embedding"],
        "head.norm.weight": weights["final_norm.weight"],
        "head.logits.weight": weights["head"].T,
    }
    for name, stack in weights.items():
        for layer, x in enumerate(stack if name.startswith("layers.") else ()):
            if x.ndim > 1:
                x = (x.reshape(-1, 32) if "out" in name else x.reshape(len(x), -1)).T
            theirs[f"blocks.{layer}.{name.split('.')[-2]}.weight"] = x
    model = peer.Llama(config.model, config.seq_len, torch.float32)
    model.load_state_dict({name: torch.tensor(x) for name, x in theirs.items()})
    rows = np.array(batch_for(program)[0])
    ours = program.skeleton.assemble(weights, {})(rows).losses().mean()
    assert model(torch.tensor(rows).long()).item() == pytest.approx(float(ours), rel=1e-5)
