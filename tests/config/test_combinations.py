"""Each pair of features that does not work is refused, with or without a built recipe."""

from dataclasses import asdict, dataclass

import pytest

from fp8train.errors import UsageError
from fp8train.precision.recipe import build_recipe
from fp8train.precision.recipes.scalify import Scalify
from fp8train.runs.preflight import check_recipe
from fp8train.runs.settings import load_config

WITH_SCALIFY = {
    "model=tiny_moe": "the recipe {} cannot serve experts",
    "optimizer=muon": "optimizer=muon does not work under {},",
    "optimizer.offload=true": "optimizer.offload does not work under {},",
    "lora.rank=4": "the recipe {} cannot use a one-byte base",
    "kernels=pallas": "kernels=pallas does not serve {}.",
    "precision.fp8_head=true": "precision.fp8_head does not work under {}.",
}


@dataclass(frozen=True, kw_only=True)
class Mine(Scalify):
    pass


@pytest.mark.parametrize(("setting", "message"), WITH_SCALIFY.items())
def test_scalify_is_refused_by_name_and_its_subclass_once_it_is_built(setting, message):
    with pytest.raises(UsageError, match=message.format("scalify")):
        load_config([setting, "precision=scalify"])
    config = load_config([setting])
    check_recipe(asdict(config), build_recipe(config.precision))
    with pytest.raises(UsageError, match=message.format("Mine")):
        check_recipe(asdict(config), Mine())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model=mlp lora.rank=4", "model=mlp is none"),
        ("model=mlp optimizer=muon", "model=mlp has none"),
        ("model=mlp data.val_fraction=0", "^data.val_fraction is for text"),
        ("model=mlp data.sources.a.path=a", "^data.sources is for text"),
        ("model=mlp seq_len=2", "^seq_len is for text"),
        ("model=mlp kernels=pallas", "^kernels=pallas is for text"),
        ("model=tiny_hybrid precision=scalify", "no scales for DeltaNet's state"),
        ("precision=mxfp8 lora.rank=4", "the recipe mx cannot use a one-byte base"),
        ("precision.per_layer=[{precision:scalify}]", r"per_layer\[0\] cannot work"),
        ("precision=scalify precision.per_layer=[{precision:fp8}]", r"per_layer\[0\] cannot work"),
    ],
)
def test_a_pair_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        config = load_config(settings.split())
        check_recipe(asdict(config), build_recipe(config.precision))
