from types import SimpleNamespace

import jax
import numpy as np
import pytest

from fp8train.errors import UsageError
from fp8train.parallel import devices
from fp8train.parallel.layout import Layout
from fp8train.runs.settings import load_config


def layout(*overrides):
    return Layout(devices.local_mesh((4, 2)), load_config(overrides).rules)


@pytest.mark.parametrize(
    ("rules", "weight", "stream"),
    [
        ("fsdp_tp", (3, 16, 32), (4, 8, 64)),
        ("embed_tp", (3, 16, 32), (4, 16, 32)),
        ("fsdp", (3, 8, 64), (2, 16, 64)),
        ("dp", (3, 64, 64), (2, 16, 64)),
    ],
)
def test_what_each_rule_set_leaves_on_a_device(rules, weight, stream):
    def shard(axes, shape):
        return layout(f"rules={rules}").sharding(axes, shape).shard_shape(shape)

    assert shard(("hidden", "mlp"), (3, 64, 64)) == weight
    assert shard(("batch", "sequence", "embed"), (16, 16, 64)) == stream


@pytest.mark.parametrize("rules", ["rules=fsdp_tp", "rules=fsdp", "rules.batch=[]"])
def test_replica_splits_the_batch_under_any_rules_and_never_a_weight(rules):
    config = load_config([rules, "mesh={replica:2,data:2,model:2}"])
    placed = Layout(devices.local_mesh(config.mesh_shape), config.rules)
    halves = np.array(jax.devices()).reshape(2, 4)  # Neighbours share a replica.
    weight = placed.sharding(("hidden", "mlp"), (8, 8)).devices_indices_map((8, 8))
    assert [weight[x] for x in halves[0]] == [weight[x] for x in halves[1]]
    rows = placed.sharding(("batch",), (16,)).devices_indices_map((16,))
    assert max(rows[x][0].stop for x in halves[0]) == min(rows[x][0].start for x in halves[1]) == 8


def test_an_axis_that_does_not_divide_is_replicated_with_one_notice(notices):
    placed = layout()
    for _ in range(2):
        assert placed.sharding(("heads",), (9,)).is_fully_replicated
    assert len(notices) == 1
    assert '"heads" axis, of size 9' in notices[0]


def test_two_axes_on_one_mesh_axis_are_both_named():
    with pytest.raises(UsageError, match=r"rules\.hidden and rules\.mlp"):
        layout("rules.mlp=[data]").sharding(("hidden", "mlp"), (8, 8))


def test_a_mesh_must_match_the_gpus(monkeypatch):
    gpus = [SimpleNamespace(platform="gpu", device_kind="NVIDIA H100")] * 4
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    with pytest.raises(UsageError, match=r"needs 8 devices.* has 4.*4x1 or 2x2 or 1x4"):
        devices.local_mesh((4, 2))


@pytest.mark.parametrize(
    ("capability", "has"), [("8.0", False), ("8.9", True), ("10.0", True), ("gfx942", False)]
)
def test_which_cards_have_fp8_units(capability, has):
    assert devices.has_fp8_units(SimpleNamespace(compute_capability=capability)) is has
