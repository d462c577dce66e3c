"""GRPO's sampler: what its samples depend on, and how it agrees with the trainer."""

import json

import jax
import numpy as np
import pytest

from fp8train.decoding.engine import Engine
from fp8train.decoding.loan import Loan
from fp8train.kernels.lowering import Lowering
from tests.objectives.made import PROMPTS, REWARD, begun

SMALL = ["objective=grpo", REWARD, "model.layers=2", "model.width=32", "objective.max_tokens=8"]
SMALL += ["objective.group=2", "batch_size=4", "data.path=asked.jsonl"]


@pytest.fixture(autouse=True)
def prompts(write):
    write("asked.jsonl", PROMPTS)


@pytest.mark.slow
def test_samples_follow_the_step_and_the_prompt_and_the_trainer_takes_their_experts():
    experts = ["model.experts=4", "model.experts_per_token=2", "model.dense_layers=[0]"]
    settings = [*SMALL, *experts, "precision=fp32", "mesh={expert:2}", "objective.slots=2"]
    program, driver, state, _ = begun(
        "model=tiny_hybrid", *settings, "model.mixers=[deltanet,attention]"
    )
    sampler, stops, reads = driver._sampler, list(range(0, 256, 5)), []
    prefill = sampler.rollout.prefill
    sampler.rollout.prefill = lambda *arguments: reads.append(1) or prefill(*arguments)

    def drawn(prompts, step=1):
        return [x.tokens.tolist() for x in sampler(state, prompts, 3, step, stops)]

    first, second = [7, 8, 9], [4]
    both = drawn([first, second])
    assert len(reads) == 2 and len({len(x) for x in both}) > 2
    assert all(x[-1] in stops or len(x) == 8 for x in both)
    assert not any(set(x[:-1]) & set(stops) for x in both)
    assert drawn([second, first]) == both[3:] + both[:3]
    assert drawn([first], step=2) != both[:3] != drawn([first, first])[3:]

    batch = driver.batch(1, state, driver.place([0, 1]))
    terms = program.jit(lambda batch: program.gradients(state.model_arrays, {}, batch)[0])
    assert terms(batch)["sampler_kl"] < 1e-10
    chosen = np.asarray(batch["experts"])
    assert (chosen[..., 0, :] == -1).all() and (chosen[:, :, :4, 1] >= 0).all()
    others = np.where(chosen < 0, chosen, (chosen + 1) % 4)
    assert (
        terms(batch | {"experts": jax.device_put(others, batch["experts"].sharding)})["sampler_kl"]
        > 1e-6
    )


def test_a_base_in_fp8_is_lent_in_the_gemms_layout_and_comes_back_bit_for_bit(monkeypatch):
    program, _, state, _ = begun(*SMALL, "lora.rank=2")
    monkeypatch.setattr(Lowering, "for_device", classmethod(lambda cls, device: cls.NATIVE))
    decoder = Engine(program.objective.blueprint, program.layout.mesh, slots=2, capacity=8).decoder
    loan = Loan(decoder, program.state_shapes.model_arrays, program.state_shapes.scales)
    before, name = jax.tree.map(np.array, state.base), "layers.mlp.down.kernel"
    with pytest.raises(KeyError), loan(state.weights, state.base, state.scales) as weights:
        assert state.base[name].values.is_deleted()
        assert weights.ends["embedding"] is state.base["embedding"]
        values = np.array(weights.layers[1][name].quantized[0].values)
        np.testing.assert_array_equal(values, before[name].values[1].T, strict=True)
        raise KeyError
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state.base), before)


@pytest.mark.slow
def test_verify_finds_the_samplers_gemms_and_plan_its_memory(cli, cuda_extra, step_alone):
    settings = [
        "objective=grpo",
        "lora.rank=16",
        "model.layers=2",
        "model.width=256",
        "kernels=xla",
    ]
    settings += [
        "batch_size=256",
        "seq_len=1024",
        "objective.max_tokens=1000",
        "objective.slots=256",
    ]
    settings += ["accumulate=256", "model.remat=full", "mesh=1x1", "--json"]
    outcome = cli("verify", *settings)
    assert outcome.code == 0, outcome.err
    report = json.loads(outcome.out)
    sampler = report["sampler"]
    in_fp8 = {x["site"] for x in sampler["matmuls"] if "reason" not in x}
    assert in_fp8 == {"attention.qkv", "attention.out", "mlp.gate_up", "mlp.down"}
    assert sampler["bytes_per_weight"] == 1
    assert sampler["added_weight_bytes"] < sampler["weight_bytes"] / 2
    assert report["peak_bytes"] == report["peaks"]["sampler"] > sampler["cache_bytes"]
    planned = json.loads(cli("plan", *settings).out)["candidates"][0]
    assert planned["peak_bytes"] == pytest.approx(report["peak_bytes"], rel=0.1)
    assert 0 < planned["sampling_seconds"] < planned["step_seconds"]
