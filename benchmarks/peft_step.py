"""A LoRA step in `transformers` and PEFT, over a bfloat16 base, timed in each usual way.

It takes overrides, and prints a JSON object: each way's median seconds, or why it did not run.
The model has random weights. `model.remat=full` turns gradient checkpointing on.
"""

import statistics
import time
from dataclasses import replace

import peft
import torch
import transformers

from benchmarks.torch_step import time_each_way
from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.models.hub_config import to_config_json

_WARM_UP_ROUNDS = 3
WAYS = {
    "as it comes": {"float32_adapters": True, "compiled": False},
    "adapters in bf16": {"float32_adapters": False, "compiled": False},
    "torch.compile": {"float32_adapters": True, "compiled": True},
}


def step_seconds(config: Config, rounds: int, *, float32_adapters: bool, compiled: bool) -> float:
    assert isinstance(config.model, ModelConfig) and config.model.vocab_size
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = transformers.AutoConfig.for_model(
        **to_config_json(replace(config.model, context=config.seq_len))
    )
    with torch.device(device):
        base = transformers.AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16)
    if config.model.remat == "full":
        base.gradient_checkpointing_enable({"use_reentrant": False})
    settings = peft.LoraConfig(r=config.lora.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, settings, autocast_adapter_dtype=float32_adapters).train()
    for layer in base.model.layers if compiled else ():
        layer.compile()
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, 1e-4, fused=True), []
    for _ in range(_WARM_UP_ROUNDS + rounds):
        start = time.perf_counter()
        rows = torch.randint(config.model.vocab_size, (config.batch_size, config.seq_len)).to(
            device
        )
        with torch.autocast(device, torch.bfloat16, enabled=float32_adapters):
            loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite().item():  # Reading it waits for all that the device has queued.
            raise ArithmeticError("the loss is not finite")
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[_WARM_UP_ROUNDS:])


if __name__ == "__main__":
    time_each_way(step_seconds, WAYS, __doc__, peft=peft.__version__)
