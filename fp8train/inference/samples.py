"""What the model makes of `eval.prompt` at each evaluation."""

import contextlib
import json
import logging
import textwrap
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from tensorboardX import SummaryWriter

from fp8train.config.model import ModelConfig
from fp8train.data.text_format import TextFormat
from fp8train.errors import Failure
from fp8train.files import write_atomically
from fp8train.inference.engine import Engine
from fp8train.inference.scheduler import decode
from fp8train.inference.text import Completion, capacity_for, prompt_ids
from fp8train.models import stored as portable
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.state import TrainState
from fp8train.scaled.array import as_array
from fp8train.tracking.console import say
from fp8train.training.step import Program

log = logging.getLogger(__name__)


class Sampler:
    """Greedy, so that a change in the text is a change in the model."""

    def __init__(self, program: Program, text: TextFormat) -> None:
        config, model = program.config, program.config.model
        assert isinstance(model, ModelConfig) and config.eval.prompt
        self.prompt, self._text, self._count = config.eval.prompt, text, config.eval.sample_tokens
        context = max(model.context or 0, config.seq_len)
        self._ids = prompt_ids(self.prompt, text.tokenizer, text.chat, context, "eval.prompt")
        capacity = capacity_for(model, context, len(self._ids) + self._count)
        # The weights stay split as the run splits them, so that their copy fits beside it.
        rules = replace(config.rules, batch=(), sequence=(), embed=())
        mesh = program.layout.mesh
        self._engine = Engine(model, program.recipe, mesh, slots=1, capacity=capacity, rules=rules)
        self._stored = program.jit(lambda held: portable.to_portable(as_array(held, "float32")))

    def __call__(self, state: TrainState) -> str:
        read = portable.reader(self._stored(state.weights))
        weights = self._engine.decoder.load(read, jax.device_get(state.scales))
        completion = Completion(self._text.tokenizer, self._ids, self._count, self._text.stop_ids())
        for _ in decode(self._engine, weights, [completion.request]):
            pass
        return completion.text


class SampleLog(contextlib.AbstractContextManager["SampleLog"]):
    """Sends each sample to the console, `samples.jsonl` and TensorBoard."""

    def __init__(self, run: Path, resume_after: int, sampler: Sampler | None) -> None:
        self._sampler, self._path = sampler, run / "samples.jsonl"
        self._lines: list[str] = []
        self._writes = sampler is not None and current_group().leads  # All decode together.
        if not self._writes:
            return
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            lines = self._path.read_text().splitlines(keepends=True)
            self._lines = [line for line in lines if json.loads(line)["step"] <= resume_after]
        # A folder of its own: TensorBoard follows only one event file in each.
        self._board = SummaryWriter(
            str(run / "tensorboard" / "samples"),
            purge_step=resume_after + 1,
            flush_secs=5,
            filename_suffix=f".{time.time_ns()}",
        )

    def add(self, step: int, state: TrainState) -> None:
        if self._sampler is None:
            return
        try:
            prompt, text = self._sampler.prompt, self._sampler(state)
        except Failure as error:  # The loop has its own rules for a model that is not finite.
            log.warning(f"step {step} has no sample: {error}")
            return
        if not self._writes:
            return
        self._lines.append(json.dumps({"step": step, "prompt": prompt, "text": text}) + "\n")
        write_atomically(self._path, "".join(self._lines))
        # Indented, it is a block of code, and none of it is taken for Markdown.
        self._board.add_text("sample", textwrap.indent(f"{prompt}\n\n{text}", " " * 4), step)
        say(f"sample: {text!r}")

    def __exit__(self, *error: Any) -> None:
        if self._writes:
            self._board.close()
