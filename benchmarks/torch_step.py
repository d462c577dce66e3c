"""The same decoder and AdamW step in PyTorch, timed in each way that is installed.

It takes overrides, and prints a JSON object: each way's median seconds, or why it did not run.
As in our step, weights and moments are float32, activations bfloat16, and the head stays wide.
"""

import argparse
import gc
import importlib
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.errors import first_line
from fp8train.runs.settings import load_config

_WARM_UP_ROUNDS = 3
_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
WAYS = {
    "bf16": {"compiled": False, "float8": False},
    "bf16, torch.compile": {"compiled": True, "float8": False},
    "torchao float8, torch.compile": {"compiled": True, "float8": True},
}


class Norm(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(model.width)), model.norm_eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.weight, self.eps).to(x.dtype)


class Block(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        assert model.kv_heads and model.head_dim and model.mlp_width
        self.shape = (model.kv_heads, model.heads // model.kv_heads + 2, model.head_dim)
        self.attention_norm, self.mlp_norm = Norm(model), Norm(model)
        fused = (model.heads + 2 * model.kv_heads) * model.head_dim
        self.qkv = nn.Linear(model.width, fused, bias=False)
        self.out = nn.Linear(model.heads * model.head_dim, model.width, bias=False)
        self.gate_up = nn.Linear(model.width, 2 * model.mlp_width, bias=False)
        self.down = nn.Linear(model.mlp_width, model.width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(heads: torch.Tensor) -> torch.Tensor:
            a, b = heads.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)

        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, self.shape)
        parts = (rotated(qkv[..., :-2, :].flatten(2, 3)), rotated(qkv[..., -2, :]), qkv[..., -1, :])
        q, k, v = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Head(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.norm, self.logits = Norm(model), nn.Linear(model.width, model.vocab_size, bias=False)

    def forward(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.logits(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Llama(nn.Module):
    def __init__(self, model: ModelConfig, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        assert model.head_dim
        self.dtype, self.embedding = dtype, nn.Embedding(model.vocab_size, model.width)
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.layers))
        self.head = Head(model)
        half = model.head_dim // 2
        angles = torch.arange(length)[:, None, None] * model.rope_theta ** (
            -torch.arange(half) / half
        )
        self.tables = (angles.cos(), angles.sin())

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The mean loss."""
        x = self.embedding(rows[:, :-1]).to(self.dtype)
        for block in self.blocks:
            x = block(x, *self.tables)
        return self.head(x, rows[:, 1:])


def step_seconds(config: Config, rounds: int, *, compiled: bool, float8: bool) -> float:
    assert isinstance(config.model, ModelConfig)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = Llama(config.model, config.seq_len, torch.bfloat16)
    if float8:
        float8_training = importlib.import_module("torchao.float8")
        settings = float8_training.Float8LinearConfig(emulate=device == "cpu")
        float8_training.convert_to_float8_training(model.blocks, config=settings)
    for part in (*model.blocks, model.head) if compiled else ():
        part.compile()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), fused=True)
    shape, seconds = (config.batch_size, config.seq_len + 1), []
    for _ in range(_WARM_UP_ROUNDS + rounds):
        start = time.perf_counter()
        rows = torch.randint(config.model.vocab_size, shape).to(device)
        with torch.autocast(device, torch.bfloat16), sdpa_kernel(_ATTENTION, set_priority=True):
            loss = model(rows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite().item():  # Reading it waits for all that the device has queued.
            raise ArithmeticError("the loss is not finite")
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[_WARM_UP_ROUNDS:])


def time_each_way(
    seconds: Callable[..., float], ways: dict[str, dict[str, bool]], about: str, **versions: str
) -> None:
    """Read the command line, time each way, and print the JSON object."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    config = load_config(args.overrides).resolved(steps=100_000, tokenizer_size=256)
    results: dict[str, float | str] = {}
    for name, way in ways.items():
        try:
            results[name] = seconds(config, args.rounds, **way)
        except (ImportError, RuntimeError) as error:  # no torchao, no compiler, or no memory
            results[name] = first_line(error)
        gc.collect()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    print(json.dumps({"device": device, **versions, "results": results}))


if __name__ == "__main__":
    time_each_way(step_seconds, WAYS, __doc__, torch=torch.__version__)
