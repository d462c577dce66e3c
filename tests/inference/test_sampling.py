import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.data.tokenizer import ByteTokenizer
from fp8train.decoding.sampling import Sampling
from fp8train.inference.text import Completion

BYTES = ByteTokenizer()


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, 9, 0.8), Sampling(2.0, 500, 0.3), Sampling(1e-40, None, 1e-40)]
)
def test_the_tokens_kept_are_those_that_a_sort_keeps(sampling):
    logits = np.random.default_rng(0).normal(size=(50, 40)).astype(np.float32)
    for row, kept in zip(logits, np.isfinite(jax.jit(sampling.shaped)(logits)), strict=True):
        order = np.argsort(-row)[: sampling.top_k]
        weights = np.exp(np.float64(row[order] - row.max()) / sampling.temperature)
        before = (np.cumsum(weights) - weights) / weights.sum()
        assert set(np.flatnonzero(kept)) == set(order[before < sampling.top_p])


def test_draws_follow_the_tempered_probabilities():
    logits = np.tile(np.log(np.float32([0.1, 0.2, 0.3, 0.4])), (20_000, 1))
    keys = jax.random.split(jax.random.key(0), len(logits))
    counts = np.bincount(jax.jit(Sampling(0.5, top_k=3).choose)(logits, keys))
    np.testing.assert_allclose(counts / len(logits), np.array([0, 4, 9, 16]) / 29, atol=0.01)


@settings(max_examples=100)
@given(
    st.text("aé世\n", max_size=10), st.lists(st.text("aé\n", min_size=1, max_size=3), max_size=2)
)
def test_streamed_text_only_grows_and_ends_before_the_first_stop(text, stops):
    completion = Completion(BYTES, list("né".encode()), 99, {255}, stops)
    request, shown = completion.request, ""
    for token in [*text.encode(), 255]:
        request.tokens.append(token)
        request.done = request.stops(request.tokens)
        assert completion.text.startswith(shown)
        shown = completion.text
        if request.done:
            break
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert shown == (text[: min(ends)[1]] if ends else text)
