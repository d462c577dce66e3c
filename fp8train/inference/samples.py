"""What the model makes of `eval.prompt` at each evaluation."""

from dataclasses import asdict, replace

import jax

from fp8train.config.mesh import WholeRows
from fp8train.config.model import ModelConfig
from fp8train.data.readers.piece import Piece
from fp8train.data.text_format import TextFormat
from fp8train.decoding.engine import Engine, capacity_for
from fp8train.decoding.scheduler import decode
from fp8train.inference.text import Completion, prompt_ids
from fp8train.models.base import base_reader
from fp8train.models.stored import reader
from fp8train.runs.state import TrainState
from fp8train.scaled.array import as_array
from fp8train.training.step import Program


class Sampler:
    """Continues the prompt from a training state. It is greedy, so only the model changes it."""

    def __init__(self, program: Program, text: TextFormat) -> None:
        config, model = program.config, program.config.model
        assert isinstance(model, ModelConfig) and config.eval.prompt
        self.prompt, self._text, self._count = config.eval.prompt, text, config.eval.sample_tokens
        context = max(model.longest, config.seq_len)
        asked = Piece.asking(self.prompt, "eval.prompt")
        self._ids = prompt_ids(asked, text.tokenizer, text.chat, replace(model, context=context))
        capacity = capacity_for(model, context, len(self._ids) + self._count)
        # The weights stay split as the run splits them, so that their copy fits beside it.
        rules = WholeRows(**asdict(replace(config.rules, batch=(), sequence=(), embed=())))
        mesh = program.layout.mesh
        blueprint = program.objective.blueprint
        self._engine = Engine(blueprint, mesh, slots=1, capacity=capacity, rules=rules)
        self._base = base_reader(program.skeleton, program.layout)
        self._stored = program.jit(lambda held: program.skeleton.split(as_array(held, "float32")))

    def __call__(self, state: TrainState) -> str:
        stored = self._stored(state.weights)
        read = reader(stored, self._base(state.base))
        weights = self._engine.decoder.load(read, jax.device_get(state.scales))
        completion = Completion(self._text.tokenizer, self._ids, self._count, self._text.stop_ids())
        for _ in decode(self._engine, weights, [completion.request]):
            pass
        return completion.text
