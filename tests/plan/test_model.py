"""The planner's parts, against counts on paper and against the compiler."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8train.config.mesh import MeshShape
from fp8train.costs.account import account
from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Node, Value
from fp8train.costs.placement import Transfer
from fp8train.costs.rates import LAUNCH_SECONDS, Rates
from fp8train.runs.settings import load_config
from fp8train.tools.plan.memory import memory_of
from fp8train.tools.plan.overlap import overlapped
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.space import Candidate
from fp8train.tools.plan.timing import timing_of
from fp8train.tools.plan.tracing import Sketches, trace
from fp8train.tools.verify.report import verify
from fp8train.training.abstract import model_flops
from tests.helpers import small_config

H100 = load_config().hardware
LAYER = 4096 * (32 + 8 + 8 + 32) * 128 + 3 * 4096 * 14336  # the weights of one of llama_8b's
TABLE = 128_256 * 4096


@pytest.fixture(scope="module")
def llama():
    """On 4x2, with two microbatches of two rows on each data shard."""
    settings = "model=llama_8b mesh=4x2 batch_size=16 accumulate=2 seq_len=8192 model.remat=full"
    config = read_request(settings.split()).space.config
    return config, trace(config)


def test_the_flops_of_llama_8b(llama):
    config, step = llama
    tokens, scores = 16 * 8192, 32 * 32 * 128 * 8192  # a token's causal half of one dot
    cost = account(step.lowered, step.placement)
    assert cost.uncosted == set()
    fp8 = sum(n for dtype, n in cost.matmul_flops.items() if dtype.startswith("float8"))
    # Remat repeats each projection but the last, whose result the backward pass does not need.
    assert 8 * fp8 == tokens * 32 * (8 * LAYER - 2 * 4096 * 14336)
    assert 8 * cost.matmul_flops["bfloat16"] == tokens * (6 * TABLE + (2 + 2 + 5) * scores)
    assert model_flops(config) == 6 * tokens * (32 * LAYER + TABLE + scores)


def test_scalifys_operations_have_rules_under_any_recipe():
    step = trace(read_request(["model=mlp", "precision=bf16"]).space.config)
    assert not account(step.lowered, step.placement).uncosted


def test_the_memory_of_llama_8b(llama):
    memory = memory_of(llama[1])
    assert memory.weights == pytest.approx(4 * (32 * LAYER + 2 * TABLE) / 8, rel=1e-3)
    assert memory.optimizer == pytest.approx(2 * memory.weights, rel=1e-3)
    # Each layer's input, in bf16 and split by sequence, and the head's gradients.
    assert 1 <= memory.activations / (32 * 2 * 8192 // 2 * 4096 * 2) < 1.25


def test_a_sketch_stands_in_for_a_trace_of_another_size(llama):
    config, exact = llama
    space = read_request(["model=llama_8b", "batch_size=16", "seq_len=8192"], 8).space
    sketches = Sketches(space, space.candidates(8))
    for accumulate, step in ((2, exact), (4, trace(replace(config, accumulate=4)))):
        candidate = Candidate(MeshShape(4, 2), "fsdp_tp", "full", accumulate)
        want, got = (timing_of(x, Rates(H100)) for x in (step, sketches(candidate)))
        assert got.seconds == pytest.approx(want.seconds, rel=0.02)
        assert got.collective_bytes == pytest.approx(want.collective_bytes, rel=0.01)
        assert memory_of(sketches(candidate)).peak == pytest.approx(memory_of(step).peak, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fp8_layers", "emulated"),
    [
        ("precision=fp8_current +precision.per_layer=[{layers:0,precision:bf16}]", 31, False),
        ("precision=mxfp8", 0, True),
        ("precision=mxfp8 hardware=b200", 32, False),
    ],
)
def test_only_what_reaches_an_fp8_gemm_runs_at_its_rate(settings, fp8_layers, emulated):
    common = "model=llama_8b batch_size=1 seq_len=1024 model.remat=none kernels=xla"
    step = trace(read_request(f"{common} {settings}".split()).space.config)
    cost = account(step.lowered, step.placement)
    fp8 = sum(n for dtype, n in cost.matmul_flops.items() if dtype.startswith("float8"))
    assert (fp8, cost.uncosted) == (6 * 1024 * fp8_layers * LAYER, set())
    assert step.program.emulated == emulated


@pytest.mark.slow
def test_only_the_heads_gradient_is_ever_whole():
    settings = "model=llama_8b precision=bf16 mesh=64x1 batch_size=64 seq_len=512 model.remat=full"
    memory = memory_of(trace(read_request(settings.split()).space.config))
    # In float32, beside the head's gathered weight in bf16. The embedding's stays in its shards.
    assert 1 < memory.temporaries / ((4 + 2) * TABLE) < 1.2


@pytest.mark.slow
def test_memory_and_collectives_are_the_compilers(cuda_extra, step_alone):
    sizes = "model.layers=4 model.width=512 model.vocab_size=4096 batch_size=32 seq_len=256"
    sizes += " model.mlp_width=2048 model.remat=dots"
    config = small_config(*sizes.split(), "mesh=4x2", "precision=fp8_block", "kernels=xla")
    compiled, step = verify(config).report, trace(config)
    assert len(compiled["failures"]) == 12  # Only our kernels take its scales.
    planned = timing_of(step, Rates(H100)).collective_bytes
    assert sum(planned.values()) == pytest.approx(
        sum(x["bytes"] for x in compiled["collectives"]), rel=0.1
    )
    memory = memory_of(step)
    assert memory.peak == pytest.approx(compiled["step_peak_bytes"], rel=0.2)


@pytest.mark.parametrize(
    ("kind", "axes", "mesh", "seconds"),
    [
        # Within a node: 7/8 of a gigabyte over NVLink, in 7 hops.
        ("all-gather", ("data",), (8, 1), 7 / 8 / 100 + 7e-6),
        ("all-reduce", ("model",), (4, 8), 2 * (7 / 8 / 100 + 7e-6)),
        # One member in each of 4 nodes, so one adapter each.
        ("all-gather", ("data",), (4, 8), 3 / 4 / 10 + 3e-5),
        # Eight members in each, whose adapters together are slower than NVLink. A ring sends
        # all shares but one over each of its links, also between two nodes.
        ("reduce-scatter", ("data",), (64, 1), 63 / 64 / 80 + 56e-6 + 7e-5),
        ("all-gather", ("model",), (1, 16), 15 / 16 / 80 + 14e-6 + 1e-5),
    ],
)
def test_links_within_a_node_and_between_nodes(kind, axes, mesh, seconds):
    card = replace(
        H100,
        link_bytes_per_second=200e9,
        link_hop_seconds=1e-6,
        network_bytes_per_second=10e9,
        network_hop_seconds=1e-5,
        efficiency=replace(H100.efficiency, link=0.5, network=1.0),
    )
    sizes = dict(zip(("data", "model"), mesh, strict=True))
    found = Rates(card).seconds(Transfer(kind, axes, 1e9), sizes)
    assert found == pytest.approx(seconds + LAUNCH_SECONDS)


def schedule(needs):
    results = [Value((), None, []) for _ in needs]
    kernels = [
        Fusion(Node("any", [], []), [], {results[at]: 1 for at in earlier}, {result: 1}, [])
        for earlier, result in zip(needs, results, strict=True)
    ]
    return Schedule([], kernels, [])


def test_a_collective_hides_behind_work_that_does_not_need_it():
    gather, matmul = (True, 2.0), (False, 3.0)
    durations = [gather, matmul, gather, matmul]
    assert overlapped(schedule([[], [0], [], [1, 2]]), durations) == 2 + 3 + 3
    assert overlapped(schedule([[], [0], [1], [2]]), durations) == 2 + 3 + 2 + 3


@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.sets(st.integers(0, 9))), max_size=9)
)
def test_two_streams_take_between_the_busier_one_and_both(kernels):
    needs = [[x for x in earlier if x < at] for at, (*_, earlier) in enumerate(kernels)]
    busy = [sum(seconds for on, seconds, _ in kernels if on == stream) for stream in (False, True)]
    assert max(busy) <= overlapped(schedule(needs), [x[:2] for x in kernels]) <= sum(busy)
