"""The step's time from a schedule, against sums on paper; and what `verify` cannot read."""

import json
from dataclasses import replace

import pytest

from fp8train.costs.placement import Transfer
from fp8train.costs.rates import LAUNCH_SECONDS, Rates
from fp8train.runs.settings import load_config
from fp8train.tools.verify import machine_code
from fp8train.tools.verify.hlo import entry_of
from fp8train.tools.verify.schedule import predict, unpredictable

H100 = load_config().hardware
RATES, MESH = Rates(H100), {"data": 8, "model": 1}
START = (
    "%s = (bf16[1024,8192], bf16[8192,8192]) all-gather-start(%shard), dimensions={0}, "
    "replica_groups={{0,1,2,3,4,5,6,7}}"
)
DONE = "%d = bf16[8192,8192] all-gather-done(%s)"
GATHER = RATES.seconds(Transfer("all-gather", ("data",), 2 * 8192**2), MESH)
DOT = LAUNCH_SECONDS + 2 * 8192**3 / (RATES.bf16_peak * RATES.efficiency.bf16)


def gemm(name="g"):
    dims = '{"lhs_contracting_dimensions":["1"]}'
    call = f'custom_call_target="__cublas$lt$matmul", backend_config={dims}'
    return f"%{name} = bf16[8192,8192] custom-call(%x, %x), {call}"


def ours(name):
    scope = f'metadata={{op_name="a/{name}/mpmd_map"}}'
    return f'%k = bf16[8192,8192] custom-call(%x, %x), custom_call_target="mosaic_gpu_v2", {scope}'


def program(*lines, body=()):
    inputs = ["%x = bf16[8192,8192] parameter(0)", "%shard = bf16[1024,8192] parameter(1)"]
    parts = (("%body", body), ("ENTRY %main", lines))
    return entry_of(
        "".join(f"{head} () {{\n  " + "\n  ".join([*inputs, *own]) + "\n}\n" for head, own in parts)
    )


class Code:
    def __init__(self, instructions=0, rate=1):
        self.instructions, self.rate = (lambda _: instructions), (lambda _: rate)


def predicted(*lines, code=None, **more):
    return predict(program(*lines, **more), code or Code(), RATES, MESH, tokens=100)


def test_a_collective_overlaps_only_what_lies_in_its_span_and_slows_that():
    bare = predicted(START, DONE, gemm())
    assert bare["step_seconds"] == pytest.approx(GATHER + DOT)
    assert (bare["exposed_seconds"], bare["bare_collective_share"]) == (GATHER, 1)
    hidden = predicted(START, gemm(), DONE)
    assert hidden["step_seconds"] == pytest.approx(DOT + GATHER * 16 / 132)
    assert (hidden["exposed_seconds"], hidden["bare_collective_share"]) == (0, 0)
    assert hidden["tokens_per_second"] == 100 / hidden["step_seconds"]
    blocking = predicted(START + ', backend_config={"is_sync":true}', gemm(), DONE)
    assert blocking["step_seconds"] == bare["step_seconds"]


def test_a_loop_runs_its_trips_and_one_with_no_count_is_not_guessed():
    loop = "%w = bf16[8192,8192] while(%x), body=%body"
    counted = loop + ', backend_config={"known_trip_count":{"n":"5"}}'
    found = predicted(counted, body=[START, DONE, gemm()])
    assert found["step_seconds"] == pytest.approx(5 * (GATHER + DOT))
    assert found["exposed_seconds"] == pytest.approx(5 * GATHER)
    assert not unpredictable(program(counted, body=[gemm()]), H100)
    assert "no fixed count" in unpredictable(program(loop, body=[gemm()]), H100)


def test_a_kernel_of_ours_waits_for_its_instructions_its_bytes_or_its_share_of_the_rate():
    def seconds(name, **code):
        return predicted(ours(name), code=Code(**code))["step_seconds"] - LAUNCH_SECONDS

    assert seconds("cast", instructions=1) == pytest.approx(6 * 8192**2 / RATES.memory)
    assert seconds("cast", instructions=1e12) == pytest.approx(1e12 / (132 * 128 * 1.98e9 / 2))
    assert seconds("block_gemm", rate=0.6) == pytest.approx((DOT - LAUNCH_SECONDS) / 0.6)


@pytest.mark.parametrize(("mask", "keys", "share"), [("CAUSAL", 2048, 0.5), ("NO_MASK", 8192, 1)])
def test_cudnns_attention_is_charged_for_all_the_keys_of_a_block(mask, keys, share):
    config = f'backend_config={{"mask_type": "{mask}"}}'
    call = f'custom-call(%q, %k, %k), custom_call_target="__cudnn$fmhaScaleBiasSoftmax", {config}'
    inputs = "%q = bf16[1,2048,4,64] parameter(2)", f"%k = bf16[1,{keys},2,64] parameter(3)"
    attention = program(*inputs, f"%a = bf16[1,4,2048,64] {call}")[-1]
    assert attention.flops == 2 * (2 * 2048 * keys * 64) * 4 * share


def test_host_memory_is_read_and_written_at_the_rate_of_its_link():
    there, here = "bf16[8192,8192]{1,0:S(5)}", "bf16[8192,8192]{1,0}"
    lines = [f"%c = ({there}, {here}, u32[]) copy-start(%x)", f"%h = {there} copy-done(%c)"]
    found = predicted(*lines, f"%y = {here} negate(%h)")
    crossing = 2 * 8192**2 / (64e9 * RATES.efficiency.link)
    assert found["step_seconds"] == pytest.approx(2 * (LAUNCH_SECONDS + crossing))
    unknown = replace(H100, host_bytes_per_second=None)
    assert "hardware.host_bytes_per_second" in unpredictable(program(*lines), unknown)
    assert not unpredictable(program(gemm()), unknown)


@pytest.mark.slow
def test_verify_only_warns_of_too_little_memory_and_of_no_disassembler(
    cli, cuda_extra, step_alone, monkeypatch
):
    tiny = ["verify", "model.layers=1", "seq_len=16", "batch_size=1", "precision=bf16"]
    tiny.append("hardware.memory_bytes=1e6")
    shown = cli(*tiny)
    assert shown.code == 0 and "note: the step does not fit" in shown.err
    assert "norm_gradient" in shown.out and "Predicted from the schedule" in shown.out
    monkeypatch.setattr(machine_code, "_disassembler", lambda: None)
    outcome = cli(*tiny, "--json")
    report = json.loads(outcome.out)
    assert outcome.code == 0 and outcome.err.count("there is no disassembler") == 1
    assert not report["machine_code"] and "schedule" not in report and report["matmuls"]
    assert not report["fits"]
