"""How plugins are found, and what is said of a bad one."""

import pytest

import fp8train
from fp8train.runs.settings import load_config
from tests.inference.test_bad_input import refused

TRACKER = "import fp8train\nfp8train.register_tracker({!r}, fp8train.Tracker)\n"


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        (None, ["No module named 'mine'", "PYTHONPATH"]),
        ("import a_library_that_is_absent", ["a_library_that_is_absent", "shows where"]),
        ("def (", ["SyntaxError"]),
        ("raise SystemExit(0)", ["SystemExit"]),
        (TRACKER.format("x") * 2, ["the tracker x is registered twice"]),
        (TRACKER.format("console"), ["the tracker console is registered twice"]),
        ("import fp8train\nfp8train.register_optimizer('sgd', print)", ["sgd is registered twice"]),
        ("import fp8train\nfp8train.register_recipe('x', dict)", ["a subclass of Recipe"]),
        ("import fp8train\nfp8train.register_family('x', fp8train.Family)", ["an instance of"]),
    ],
)
def test_a_bad_plugin(cli, tmp_path, unload, source, causes):
    if source:
        (tmp_path / "mine.py").write_text(source)
    for command in (
        ["train", "plugins=[mine]"],
        ["prepare", "plugins=mine"],
        ["report", ".", "--plugin", "mine"],
    ):
        refused(cli(*command), "the plugin mine", *causes)
        unload()
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("plugins=[mine.py]", "not the name of a module"),
        ("plugins=[a/b]", "not the name of a module"),
        (
            "optimizer.name=lion optimizer.momentum_dtype=float32",
            "optimizer.name=lion is not known",
        ),
        ("precision.recipe=power_of_two", "plugins=[MODULE]"),
        ("model.family=mixtrel", "mixtral"),
        ("trackers=[csv]", "trackers=csv is not known"),
        (
            "plugins=[examples.plugins.lion] optimizer.name=lion optimizer.momentum_dtyp=1",
            "momentum_dtype?",
        ),
        (
            "plugins=[examples.plugins.lion] optimizer.name=lion optimizer.momentum_dtype=1",
            "bfloat16",
        ),
        (
            "plugins=[examples.plugins.lion] optimizer.name=adamw optimizer.momentum_dtype=1",
            "not a setting",
        ),
    ],
)
def test_a_name_that_nothing_registers(cli, settings, cause):
    refused(cli("train", *settings.split()), cause)


def test_a_plugins_recipe_inherits_only_the_keys_that_are_typed():
    chosen = ["plugins=[examples.plugins.power_of_two]", "precision.recipe=power_of_two"]
    assert load_config(chosen).precision == {"recipe": "power_of_two", "dtype": "bfloat16"}
    assert load_config([*chosen, "precision.margin=0"]).precision["margin"] == 0


@pytest.mark.slow
def test_a_sweep_loads_a_plugin_from_the_current_folder(cli, tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import fp8train\n"
        "class Mark(fp8train.Tracker):\n"
        "    def close(self): (self.run.folder / 'mark').write_text(self.run.config['mesh'])\n"
        "fp8train.register_tracker('mark', Mark)\n"
    )
    plain = [x for x in tiny if not x.startswith("mesh=")]
    sweep = ["plugins=[mine]", "trackers=[mark]", "mesh=1x1,{replica:2,data:1}", "--multirun"]
    outcome = cli(*plain, "steps=1", "run_dir=sweep", *sweep)
    assert outcome.code == 0, outcome.err
    assert [(tmp_path / f"sweep/{n}/mark").read_text() for n in (0, 1)] == [
        "1x1",
        "{replica:2,data:1,model:1}",
    ]


def test_the_package_exports_what_a_plugin_needs():
    kinds = ("recipe", "optimizer", "family", "tracker")
    bases = {"Recipe", "OptimizerConfig", "Family", "Tracker"}
    assert {f"register_{kind}" for kind in kinds} | bases <= set(fp8train.__all__)
