"""Objectives that are written outside the package."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fp8train
from fp8train.inference.source import open_source
from fp8train.models import loss as head
from tests.helpers import batch_for, read_metrics, small_program
from tests.inference.test_bad_input import refused

SMOOTHING = ["plugins=[examples.plugins.label_smoothing]", "objective.name=label_smoothing"]


def test_label_smoothing_is_that_of_optax_in_chunks_and_microbatches(monkeypatch):
    monkeypatch.setattr(head, "CHUNK", 4096)
    settings = ["objective.smoothing=0.3", "precision=fp32", "model.layers=1", "accumulate=2"]
    program = small_program(*SMOOTHING, *settings, "mesh=2x2")
    weights, batch = program.init().weights, batch_for(program)
    rows = np.asarray(batch).reshape(8, -1)

    def plain(weights):
        model = program.skeleton.assemble(weights, {})
        logits = model.ends.logits(model.hidden(rows[:, :-1])[0].reshape(-1, 32))
        targets = rows[:, 1:].reshape(-1)
        labels = optax.smooth_labels(jax.nn.one_hot(targets, 256), 0.3)
        return optax.softmax_cross_entropy(logits, labels).mean(), logits.argmax(-1) == targets

    # A head that knows the letter e, so that the accuracy is neither 0 nor 1.
    weights["head"] = weights["head"].at[:, ord("e")].multiply(40)
    (wanted, hits), slopes = jax.jit(jax.value_and_grad(plain, has_aux=True))(weights)
    terms, grads, _ = program.jit(lambda *x: program.gradients(*x, probing=False))(
        weights, {}, batch
    )
    assert float(terms["loss"]) == pytest.approx(float(wanted), rel=1e-5)
    assert 0 < float(terms["accuracy"]) == pytest.approx(np.mean(np.asarray(hits)))
    for name, slope in slopes.items():
        np.testing.assert_allclose(grads[name], slope, atol=1e-5)


class Distil(fp8train.Objective):
    """The KL from the run "teacher", on a batch that is a dictionary. Odd steps weigh nothing."""

    def second_model(self):
        return "teacher"

    def batch(self, rows):
        return {"rows": rows, "weight": np.ones(len(rows))}

    def scored_share(self, batch):
        return 1

    def before_step(self, step, weights, batch):
        return batch | {"weight": batch["weight"] * (step % 2 == 0)}

    def loss(self, model, batch, share):
        teacher = model.second(batch["rows"])

        def divergence(logits, log_sums, hidden):
            theirs = jax.nn.log_softmax(hidden @ teacher.ends.output_head()[1])
            return {"loss": (jnp.exp(theirs) * (theirs - logits + log_sums[..., None])).sum(-1)}

        return model(batch["rows"]).mean(share * batch["weight"].mean(), divergence, teacher.hidden)


@pytest.mark.slow
def test_an_objective_has_its_own_batch_a_second_model_and_work_between_steps(cli, tiny):
    assert cli(*tiny, "run_dir=teacher", "steps=4", "optimizer.lr=0.05").code == 0
    fp8train.register_objective("distil", Distil)
    settings = [
        *tiny,
        "objective.name=distil",
        "steps=2",
        "log.every=1",
        "optimizer.weight_decay=0",
    ]
    for run, start in (("new", []), ("copy", ["init_from=teacher"])):
        outcome = cli(*settings, *start, f"run_dir={run}")
        assert outcome.code == 0, outcome.err
    first, second = (row["loss"] for row in read_metrics("new"))
    assert first == 0 and second > 0.1
    assert read_metrics("copy")[1]["loss"] == pytest.approx(0, abs=1e-5)
    assert open_source("new").model.layers == open_source("teacher").model.layers
    planned = cli("plan", *settings[1:], "mesh=2x1", "accumulate=1", "model.remat=none", "--json")
    memory = json.loads(planned.out)["candidates"][0]["memory"]
    assert memory["weights"] == pytest.approx(memory["optimizer"], rel=0.01)  # Two of each.


GOOD = "    def loss(self, model, batch, share): return model(batch).mean(share)\n"


@pytest.mark.parametrize(
    ("body", "causes"),
    [
        ("    pass", ["lacks the method loss", "loss(self, model, batch, share)"]),
        ("    def loss(self, model): pass", ["method loss takes other arguments"]),
        ("    def loss(self, m, b, s): return m(b).losses().sum()", ["method loss must return"]),
        ("    def loss(self, m, b, s): return m.logits", ["method loss failed", "AttributeError"]),
        (GOOD + "    def batch(self, rows): return rows[0]", ["method batch must"]),
        (GOOD + "    def scores(self, model, rows): return {}", ["method scores must"]),
    ],
)
def test_one_that_breaks_the_protocol_is_refused(cli, tiny, tmp_path, unload, body, causes):
    source = "import fp8train\nclass Mine(fp8train.Objective):\n{}\n"
    source += "fp8train.register_objective('mine', Mine)"
    (tmp_path / "mine.py").write_text(source.format(body))
    settings = [*tiny, "plugins=[mine]", "objective.name=mine", "run_dir=run"]
    outcome = cli(*settings)
    refused(outcome, "the objective mine", *causes)
    unload()
    with pytest.raises(fp8train.UsageError) as raised:
        fp8train.train(*settings[1:])
    assert str(raised.value) in outcome.err
    assert not (tmp_path / "run").exists()
