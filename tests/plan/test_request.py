"""What `plan` searches, and what it holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.tools.plan.request import read_request


def searched(*overrides, devices=8, config_dir=None):
    request = read_request(["model=llama_8b", *overrides], devices, config_dir)
    found = [x.settings() for x in request.space.candidates(request.devices)]
    return {key: {x[key] for x in found} for key in found[0]}


def test_everything_is_searched_unless_it_is_set():
    assert searched() == {
        "mesh": {"8x1", "4x2", "2x4", "1x8"},
        "rules": {"fsdp_tp", "embed_tp", "dp"},  # On 8x1, fsdp is fsdp_tp.
        "remat": {"none", "dots", "full"},
        "accumulate": {1, 2, 4, 8, 16},
    }
    # These are the defaults, and are held all the same.
    assert searched("rules=fsdp_tp", "model.remat=dots", "accumulate=1", "mesh=4x2") == {
        "mesh": {"4x2"},
        "rules": {"fsdp_tp"},
        "remat": {"dots"},
        "accumulate": {1},
    }
    assert searched("rules.vocab=[]")["rules"] == {"fsdp_tp"}


def test_an_experiment_holds_its_settings_until_they_are_freed(tmp_path):
    for group in ("experiment", "rules"):
        (tmp_path / group).mkdir()
    (tmp_path / "rules/zero.yaml").write_text(
        "batch: [data]\nhidden: [data]\nvocab: [model]\nheads: [model]\nmlp: [model]"
    )
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [llama_8b_8k, override /rules: fsdp]"
    )
    held = searched("experiment=mine", devices=None, config_dir=str(tmp_path))
    assert held == {"mesh": {"8x1"}, "rules": {"fsdp"}, "remat": {"none"}, "accumulate": {16}}
    freed = searched(
        "experiment=llama_8b_8k", "accumulate=auto", devices=32, config_dir=str(tmp_path)
    )
    copied = {
        f"{{replica:{32 // n},data:{n // m},model:{m}}}" for n in (8, 16) for m in (1, 2, 4, 8)
    }
    assert freed["mesh"] == {"32x1", "16x2", "8x4", "4x8"} | copied
    assert (freed["remat"], max(freed["accumulate"])) == ({"none"}, 32)
    assert "zero" in freed["rules"]


@pytest.fixture(scope="module")
def space():
    return read_request(["model=llama_70b", "batch_size=360"]).space


@settings(max_examples=25)
@given(devices=st.integers(1, 3000))
def test_a_count_has_candidates_exactly_if_its_factors_split_the_batch_and_the_heads(
    space, devices
):
    meshes = {
        (devices // m, m) for m in (1, 2, 4, 8) if devices % m == 0 and 360 % (devices // m) == 0
    }
    found = [x for x in space.candidates(devices) if x.rules == "fsdp_tp"]
    assert {(x.shape.data, x.shape.model) for x in found if x.shape.replica == 1} == meshes
    for x in found:
        assert (x.shape.replica * x.shape.data, x.shape.model) in meshes
        assert 360 % (x.shape.replica * x.shape.data * x.accumulate) == 0
        assert x.shape.replica == 1 or x.shape.data * x.shape.model % 8 == 0
