"""Fills in the blanks that need the devices: the rows that LoRA trains, and sizes that must fit."""

import logging
import math
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from fp8train.config.memory import host_memory_bytes
from fp8train.config.model import ModelConfig
from fp8train.data.corpus import Corpus
from fp8train.data.sources import Begun
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles
from fp8train.models.hub_config import pretrained_model
from fp8train.models.token_rows import unlearned
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.layout import Layout
from fp8train.parallel.memory import peak_bytes
from fp8train.parallel.stopping import compile_limit
from fp8train.runs.chosen import earlier_choice
from fp8train.runs.origin import Beginning
from fp8train.tracking.console import say
from fp8train.training import fitting
from fp8train.training.inputs import Inputs
from fp8train.training.step import Program

log = logging.getLogger(__name__)


def settle(inputs: Inputs, begun: Begun | None, mesh: Mesh) -> tuple[Inputs, Program]:
    """The inputs with no blanks left, and their program."""
    if inputs.asked.lora.rank:
        tokens = _trained_tokens(inputs, Layout(mesh, inputs.asked.rules))
        inputs.asked = inputs.asked.having({"lora.tokens": tokens or None})
    config, device = inputs.resolved(inputs.last_step()), mesh.local_devices[0]
    if device.platform == "gpu":
        say("checking the kernels...")
    program, wanted = Program(config, mesh, chosen=earlier_choice(config, device)), config.seq_len
    if fitting.is_auto(inputs.asked):
        say("fitting the batch to the memory...")
    while fitting.is_auto(inputs.asked) and (smaller := fitting.smaller(inputs.asked, mesh.shape)):
        if _fits(program):
            break
        inputs = Inputs(replace(smaller, blanks=()), begun)
        inputs.asked = replace(inputs.asked, blanks=smaller.blanks)
        program = Program(inputs.resolved(inputs.last_step()), mesh)
    if program.config.seq_len < wanted:
        log.warning(
            f"rows of {wanted:,} tokens do not fit, so seq_len is {program.config.seq_len:,}."
        )
    return inputs, program


def room_of(device: Any, neighbours: int) -> float:
    """The bytes that a program may take on a device. A CPU's `neighbours` share the host's."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory_bytes() / neighbours


def _fits(program: Program) -> bool:
    devices = program.layout.mesh.local_devices
    try:
        with compile_limit(program.config.timeout.compile):
            needed: float = peak_bytes(program.lower_step().compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed = math.inf
    # An allocator's gaps, and a save, take the rest.
    return all(current_group().gather(needed < 0.92 * room_of(devices[0], len(devices))))


def _trained_tokens(inputs: Inputs, layout: Layout) -> tuple[int, ...]:
    """`lora.tokens` in order, with a parent's. By default those that the base never learned."""
    config, data = inputs.resolved(1), inputs.data
    model, tokens = config.model, set(config.lora.tokens or ())
    assert isinstance(model, ModelConfig) and model.vocab_size and isinstance(data, Corpus)
    if outside := [token for token in tokens if token >= model.vocab_size]:
        raise UsageError(
            f"lora.tokens has {outside[0]}, and the vocabulary has {model.vocab_size:,}. Drop it."
        )
    if inputs.resumes:
        return tuple(sorted(tokens))
    beginning = Beginning(config, data)
    tokens.update(beginning.inherited_tokens)
    base = None if config.branch_from or config.lora.tokens is not None else beginning.base()
    if base and "seed" not in base.record:
        used = data.used_tokens()
        found = unlearned(base.reader(layout), model, layout, used, data.tokenizer.added)
        tokens.update(current_group().decide(lambda: sorted(found)))
        if model.source and not beginning.checkpoint:  # All rows that it gains are new.
            rows = pretrained_model(ModelFiles(model.source)).vocab_size or 0
            tokens.update(range(rows, model.vocab_size))
    return tuple(sorted(tokens))
