import itertools

import hydra
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fp8train.config.compose import CONFIG_DIR
from fp8train.errors import UsageError
from fp8train.precision.recipe import build_recipe
from fp8train.runs.settings import load_config


def _shipped():
    """Every shipped file, in as few commands as one choice from each group allows."""
    groups = [x for x in sorted(CONFIG_DIR.iterdir()) if x.is_dir()]
    choices = {x.name: [f"{x.name}={y.stem}" for y in sorted(x.glob("*.yaml"))] for x in groups}
    alone = [*choices.pop("experiment"), *choices.pop("model")]
    together = (" ".join(filter(None, row)) for row in itertools.zip_longest(*choices.values()))
    return [*alone, *together]


@pytest.mark.parametrize("choices", _shipped())
def test_every_shipped_config_composes(choices):
    pretrained = choices.endswith(("=finetune", "=lora", "=dpo", "=distill", "=grpo"))
    offline = ["model.pretrained=null"] * pretrained
    config = load_config([*choices.split(), "data.path=somewhere", *offline])
    assert build_recipe(config.precision).dtype


@settings(max_examples=8)
@example("é =,()[]{}'\"\\:@*#\\'\\")
@given(st.text("aé1 =,()[]{}'\"\\:@*#", min_size=1, max_size=8))
def test_a_path_arrives_as_typed(name):
    assert load_config([f"data.path=/{name}"]).data.path == f"/{name}"


@pytest.mark.parametrize("key", ["zzz", "+zzz", "model.zzz", "data.zzz", "+data.sources.a.zzz"])
def test_an_unknown_key_gets_the_few_nearest(key):
    with pytest.raises(UsageError, match="zzz is not a setting") as error:
        load_config([f"{key}=1"])
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(
    ("override", "got"), [("model=3", "a number"), ("experiment=null", "null")]
)
def test_a_group_takes_only_a_name(override, got):
    with pytest.raises(UsageError, match=f"was given {got}, but takes the name"):
        load_config([override])


def test_a_mesh_may_be_a_mapping_in_yaml_and_an_override_replaces_it_whole(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nmesh:\n  replica: 2\n  data: 4\n"
    )

    def mesh(*overrides):
        return load_config(["experiment=mine", *overrides], str(tmp_path)).mesh

    assert mesh() == "{replica:2,data:4,model:1}"
    assert mesh("mesh={data:4,model:2}") == mesh("mesh=4x2") == "4x2"


def test_it_composes_inside_the_callers_own_hydra_app(tmp_path):
    (tmp_path / "theirs.yaml").write_text("colour: red\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_config(["steps=7"]).steps == 7
        assert hydra.compose("theirs").colour == "red"


def test_sources_need_no_plus_sign():
    config = load_config(["data.sources.b.path=x,y", "data.sources.a={path:z,weight:3}"])
    sources = config.data.named_sources()
    assert [(n, s.path, s.weight) for n, s in sources.items()] == [("a", "z", 3), ("b", "x,y", 1)]


@pytest.mark.parametrize(("steps", "warmup", "log"), [(3, 0, 1), (300, 15, 5), (10**6, 2000, 100)])
def test_defaults_follow_the_runs_length(steps, warmup, log):
    config = load_config([f"steps={steps}"]).resolved(steps=steps, tokenizer_size=256)
    assert (config.optimizer.warmup_steps, config.log.every) == (warmup, log)
    assert config.optimizer.decay_steps == steps - warmup


def test_a_setting_with_no_effect_gets_a_notice():
    optimizer = load_config(["optimizer.schedule=constant", "optimizer.min_lr=0"]).optimizer
    assert "optimizer.min_lr has no effect" in next(optimizer.notices(10))
