"""Each objective's loss and gradients on a mesh, against its definition in plain PyTorch."""

import jax
import numpy as np
import pytest

from fp8train.data import flags
from fp8train.models import loss as head
from fp8train.models.hub_tensors import tensors
from fp8train.models.stored import reader
from tests.objectives.made import PAIRS, PROMPTS, REWARD, begun
from tests.pretrained import write_model

pytestmark = pytest.mark.slow
COMMON = ["model.pretrained=student", "precision=fp32", "mesh=2x2", "accumulate=2", "batch_size=4"]


@pytest.fixture
def torch(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", 2**11)  # The logits then come in several chunks.
    write_model(tmp_path / "student", "llama2")
    write_model(tmp_path / "other", "llama3", vocab_size=288, num_hidden_layers=1, hidden_size=48)
    return reference.torch


def load(reference, name):
    return reference.transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def log_probabilities(torch, model, ids, temperature=1.0):
    """Of each token after the first."""
    ids = torch.tensor(ids)
    return (
        (model(ids[None, :-1]).logits[0] / temperature)
        .log_softmax(-1)
        .gather(1, ids[1:, None])[:, 0]
    )


def assert_agrees(program, state, batch, model, wanted, **metrics):
    def passes(arrays, batch):
        terms, grads, _ = program.gradients(arrays, {}, batch)
        return terms, program.skeleton.split(grads)

    terms, grads = jax.device_get(program.jit(passes)(state.model_arrays, batch))
    for name, x in {"loss": wanted, **metrics}.items():
        assert terms[name] == pytest.approx(x.item(), abs=1e-5), name
    wanted.backward()
    slopes, read = {name: x.grad.numpy() for name, x in model.named_parameters()}, reader(grads)
    assert min(np.abs(x).max() for x in slopes.values()) > 1e-3
    for tensor in tensors(program.config.model):
        own = tensor.theirs([read(part.name, tensor.layer) for part in tensor.parts])
        np.testing.assert_allclose(own, slopes.pop(tensor.name), atol=1e-4, err_msg=tensor.name)
    assert not slopes


def test_dpo(torch, reference, write):
    data = f"data.path={write('pairs.jsonl', PAIRS[:6])}"
    settings = ["objective=dpo", "objective.beta=0.3", "seq_len=40", "data.val_fraction=0"]
    program, driver, state, _ = begun(*COMMON, *settings, data)
    model, other, gains, table = load(reference, "student"), load(reference, "other"), [], {}
    rows = driver.data.rows
    assert sum(map(len, rows)) == 6 and len(rows) <= 4

    def margin(model, pair):
        """As TRL has it: over all of each answer and its end token, after the prompt."""
        texts = ([*(pair["prompt"] + pair[side]).encode(), 255] for side in ("chosen", "rejected"))
        chosen, rejected = (
            log_probabilities(torch, model, x)[len(pair["prompt"]) - 1 :] for x in texts
        )
        return chosen.sum() - rejected.sum()

    for example in (x for row in rows for x in row):
        pair = next(x for x in PAIRS if x["prompt"] == example.prompt)
        table[example.digest] = margin(other, pair).item()
        gains.append(0.3 * (margin(model, pair) - table[example.digest]))
    gains = torch.stack(gains)
    wanted = -torch.nn.functional.logsigmoid(gains).mean()
    metrics = {"reward_margin": gains.mean(), "reward_accuracy": (gains > 0).float().mean()}
    assert_agrees(program, state, driver._placed(rows, table), model, wanted, **metrics)


def test_distill(torch, reference, write, corpus):
    settings = ["objective=distill", "objective.teacher=other", "seq_len=16", f"data.path={corpus}"]
    program, driver, state, start = begun(*COMMON, *settings)
    rows, model = driver.data.batch(start.rows, 4)[0].astype(np.int32), load(reference, "student")
    ids = torch.tensor(rows).long()
    ours = model(ids[:, :-1]).logits.log_softmax(-1).flatten(0, 1)
    theirs = load(reference, "other")(ids[:, :-1]).logits[..., :272].log_softmax(-1).flatten(0, 1)
    wanted = torch.nn.functional.kl_div(
        ours, theirs.detach(), reduction="batchmean", log_target=True
    )
    nats = torch.nn.functional.nll_loss(ours, ids[:, 1:].flatten())
    assert_agrees(program, state, program.place(rows), model, wanted, cross_entropy=nats)


def test_grpo(torch, reference, write):
    settings = ["objective=grpo", REWARD, "objective.group=2", "objective.max_tokens=9"]
    settings += ["objective.temperature=0.7", "objective.beta=0.05", "seq_len=16"]
    settings.append(f"data.path={write('asked.jsonl', PROMPTS)}")
    program, driver, state, _ = begun(*COMMON, *settings)
    model, rng = load(reference, "student"), np.random.default_rng(0)
    batch = program.objective.batch(np.full((4, 17), flags.PADDING, np.int32))
    nats = np.zeros((4, 16))
    batch["advantages"][:], losses, gaps, weights = rng.normal(size=4), [], [], []
    for row, (asked, answered) in enumerate([(3, 9), (1, 2), (8, 9), (5, 1)]):
        ids, own = rng.integers(272, size=asked + answered), slice(asked - 1, asked + answered - 1)
        batch["rows"][row, : len(ids)] = ids | flags.UNSCORED * (np.arange(len(ids)) < asked)
        now = log_probabilities(torch, model, ids, 0.7)[own]
        old = now.detach()
        nats[row, own] = -old
        sampled, first = (old + torch.tensor(rng.normal(size=answered)).float() for _ in range(2))
        batch["sampled"][row, own], batch["reference"][row, own] = -sampled, -first
        ratio, gain = (now - old).exp(), float(batch["advantages"][row])
        surrogate = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        kl = ((first - now).exp() - (first - now) - 1) * ratio
        weights.append((old - sampled).exp())
        losses.append(surrogate * weights[-1].clamp(max=2) + 0.05 * kl)
        gaps.append((old - sampled) ** 2 / 2)
    assert torch.cat(weights).max() > 2
    shapes = program.batch_shape
    batch = {
        n: jax.device_put(x.reshape(shapes[n].shape), shapes[n].sharding) for n, x in batch.items()
    }
    frozen = {n: 0 * x if n in state.weights else x for n, x in state.model_arrays.items()}
    np.testing.assert_allclose(
        driver._reference(frozen, {}, batch["rows"]).reshape(4, 16), nats, atol=1e-4
    )
    assert_agrees(
        program, state, batch, model, torch.cat(losses).mean(), sampler_kl=torch.cat(gaps).mean()
    )
