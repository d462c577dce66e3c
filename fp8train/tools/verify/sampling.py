"""Compiles an objective's sampler, and reads its matmuls and its memory."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fp8train.decoding.engine import bucket
from fp8train.parallel.host_array import device_bytes
from fp8train.parallel.placement import shard_bytes
from fp8train.tools.verify.footprint import made_by
from fp8train.tools.verify.hlo import Instruction, instructions
from fp8train.tools.verify.traffic import moved_bytes
from fp8train.training.drivers.sampler import Sampler
from fp8train.training.step import Program


class CompiledSampler(NamedTuple):
    """What was read of a sampler's programs."""

    matmuls: list[Instruction]  # of one token in each slot
    peak_bytes: int
    figures: dict[str, Any]


def compile_sampler(program: Program, sampler: Sampler) -> CompiledSampler:
    """Compile the loop over tokens, and the prefill of the longest prompt."""
    loan, rollout, state = sampler.loan, sampler.rollout, program.state_shapes
    longest = bucket(program.config.seq_len - rollout.max_tokens)
    seeds, stops = np.zeros(2, np.uint32), np.zeros(2, np.int32)
    loop = rollout.advance.lower(loan.shapes, rollout.shapes, seeds, stops, 0).compile()
    prefill = rollout.prefill.lower(loan.shapes, np.zeros(longest, np.int32), 0).compile()

    lent = [shard_bytes(state.base[name]) for name in loan.lent]
    weights = shard_bytes(loan.shapes)
    added = weights - sum(lent) - shard_bytes([loan.shapes.ends[name] for name in loan.shared])
    decoding = shard_bytes(rollout.shapes) + max(made_by(loop), made_by(prefill))
    peak = device_bytes([state, program.batch_shape]) + added + max([decoding, *lent])

    found = list(instructions(loop.as_text() or ""))
    kernels = [x for own in loan.shapes.layers for n, x in own.items() if n.endswith(".kernel")]
    values = [x.quantized[0].values for x in kernels]
    figures = {
        "slots": rollout.engine.slots,
        "bytes_per_weight": sum(x.size * x.dtype.itemsize for x in values)
        / sum(x.size for x in values),
        "weight_bytes": weights,
        "added_weight_bytes": added,
        "cache_bytes": shard_bytes(jax.tree.leaves(rollout.shapes.caches)),
        "traffic_bytes": sum(moved_bytes(x) for x in found if not x.is_matmul),
    }
    return CompiledSampler([x for x in found if x.is_matmul], peak, figures)
