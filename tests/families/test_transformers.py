"""Each family against `transformers` in float32: logits, gradients, decoding and a round trip."""

import jax
import numpy as np
import pytest

from fp8train.decoding.scheduler import Request, decode
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source
from fp8train.models.hub_tensors import tensors
from fp8train.models.stored import reader
from tests.families.made import TOKENS, VARIANTS, load, logits, make
from tests.pretrained import read_tensors


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_family_agrees(reference, cli, tmp_path, variant):
    theirs, ids = make(tmp_path / "in", variant), reference.torch.tensor([TOKENS])
    wanted = theirs(ids[:, :-1]).logits[0]
    reference.torch.nn.functional.cross_entropy(wanted, ids[0, 1:]).backward()

    runner = Runner(open_source("in"), "fp32")
    skeleton, weights, _ = runner.whole_model(runner.blueprint)

    def loss(weights):
        model = skeleton.assemble(weights, {})
        found = model(np.int32([TOKENS]))
        head, kernel, _ = model.ends.output_head()
        return found.mean(1)[0], head.logits(found.hidden[0], kernel)

    @jax.jit
    def passes(weights):
        grads, found = jax.grad(loss, has_aux=True)(weights)
        return skeleton.split(grads), found

    grads, ours = jax.device_get(passes(weights))
    assert ours.std() > 0.5
    np.testing.assert_allclose(ours, wanted.detach(), atol=1e-4)
    slopes, read = {name: x.grad.numpy() for name, x in theirs.named_parameters()}, reader(grads)
    for tensor in tensors(runner.source.model, stacked=True):
        own = tensor.theirs([read(part.name, tensor.layer) for part in tensor.parts])
        # What is no parameter of theirs, such as a router's bias, has no gradient.
        np.testing.assert_allclose(own, slopes.pop(tensor.name, 0), atol=1e-4, err_msg=tensor.name)
    assert not slopes

    # One slot serves all three, so each must forget the one before. Phi-3's first one outgrows
    # its original context.
    requests = [Request(TOKENS[:length], 9) for length in (9, 1, 16)]
    list(decode(*runner.engine(1, 32, None), requests))
    for request in requests:
        text = [*request.prompt, *request.tokens]
        lengths = range(len(request.prompt), len(text))
        each = np.stack([logits(theirs, text[:length])[-1] for length in lengths])
        assert request.tokens == each.argmax(-1).tolist()
        losses = -jax.nn.log_softmax(each).max(-1)
        np.testing.assert_allclose(request.losses, losses, atol=1e-4)

    assert cli("export", "in", "--out", "out").code == 0
    assert read_tensors(tmp_path / "out") == read_tensors(tmp_path / "in")
    np.testing.assert_array_equal(logits(load(tmp_path / "out")), logits(load(tmp_path / "in")))
