"""A save and a load beside a state that nearly fills its card."""

import jax
import numpy as np
import pytest

from fp8train.config.memory import memory_share, reserve_memory
from fp8train.errors import UsageError
from fp8train.parallel.placement import shard_bytes
from fp8train.runs.checkpoint import files
from fp8train.runs.checkpoint.items import Survey, pack, stored_slots
from fp8train.runs.checkpoint.staging import Staging
from fp8train.runs.settings import load_config
from fp8train.tools.verify.footprint import load_bytes, save_bytes
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training.build import build_program
from tests.helpers import small_program, through_the_host

NAMES = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"]


@pytest.mark.slow
def test_each_adds_at_most_a_tenth_in_the_compile_for_h100s(cuda_extra):
    config = load_config(["model=llama_70b", "kernels=xla"]).resolved(steps=9, tokenizer_size=256)
    program = build_program(config, compile_only_mesh(config.hardware, (8, 4)))
    state = shard_bytes(program.state_shapes)
    assert state < save_bytes(program) <= 1.1 * state
    assert state < load_bytes(program) <= 1.1 * state


def test_checksums_on_a_cpu_write_no_array_out():
    program = small_program("model.width=256")
    compiled = Survey(program.layout).measure.lower(stored_slots(program)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes(program.state_shapes) / 100


def test_arrays_that_leave_in_slabs_arrive_whole():
    """With no moments, one projection is far more than a tenth of the state."""
    program = small_program("mesh=2x2", "optimizer=sgd", "model.layers=5", "model.mlp_width=512")
    state, staging = program.init(), Staging(program)
    held = stored_slots(program, state)
    slabs = [slab for some in staging.slabs.values() for slab in some]
    assert min(slab.rows for slab in slabs if slab.part == "layers.mlp.gate") < 5
    items, plain = staging(held), program.jit(pack)(held)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(items)} == {"pinned_host"}
    jax.tree.map(np.testing.assert_array_equal, through_the_host(program, state), state)
    jax.tree.map(lambda x: x.delete(), state)  # as the next step does
    jax.tree.map(np.testing.assert_array_equal, items, plain)


def test_orbax_is_given_no_time_limit_that_could_end_before_ours(monkeypatch, tmp_path):
    seen = []

    def save(path, items):
        from orbax.checkpoint.experimental.v1._src.context.context import get_context

        seen.append(get_context().asynchronous.timeout_secs)

    monkeypatch.setattr(files.ocp, "save_checkpointables_async", save)
    files.start_writing(tmp_path, {}, {})
    assert seen[0] > 100 * load_config([]).timeout.other


@pytest.mark.parametrize("name", [None, *NAMES])
def test_a_run_takes_nine_tenths_unless_the_user_says(monkeypatch, name):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    for each in NAMES:
        monkeypatch.setenv(each, "0.5" if each == name else "")
    reserve_memory()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == memory_share()
    assert memory_share() == (0.5 if name else 0.9)
    monkeypatch.setenv(name or NAMES[0], "90%")
    with pytest.raises(UsageError, match="is no share"):
        memory_share()
