"""An export keeps wide the sites that harm its loss, and says how sure it is of the rest."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats

from fp8train.inference.quantizing import mending
from fp8train.inference.quantizing.losses import RowLosses, Shift
from fp8train.inference.quantizing.rows import ExportRows
from fp8train.inference.source import open_source
from tests.helpers import prose
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json, write_model

LETTERS = "abcdefghijklmnop"


def write_reciter(folder):
    """A model that knows the next letter, through the MLP of layer 1.

    That MLP has one huge feature, which it ignores. Rounded beside it, the others vanish.
    """
    path = write_model(folder, dtype=np.float32, tie_word_embeddings=False) / "model.safetensors"
    files = safetensors.numpy.load_file(path)
    files = {n: np.ones_like(x) if "norm" in n else x / 20 for n, x in files.items()}
    ids, own = list(LETTERS.encode()), np.arange(16)
    gate, up, down = (files[f"model.layers.1.mlp.{x}_proj.weight"] for x in ("gate", "up", "down"))
    files["model.embed_tokens.weight"][ids, own] = gate[own, own] = up[own, own] = 1
    down[16 + own, own] = 0.05
    files["lm_head.weight"][np.roll(ids, -1), 16 + own] = 1
    gate[47, :16], up[47, :16], down[:, 47] = 1, 2**24, 0
    safetensors.numpy.save_file(files, path)
    Path("a.txt").write_text(LETTERS * 16)


def test_the_harmful_site_stays_wide_and_is_named(cli):
    write_reciter(Path("in"))
    done = as_json("export", "in", "--out", "out", "--dtype", "fp8", "--data", "a.txt")
    assert done["wide_sites"] == [{"site": "mlp.down", "layers": [1], "reason": "shift"}]
    loss = done["loss"]
    assert loss["unmended_shift"] > 1 and loss["interval"][0] <= loss["shift"] < 0.02
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert config["ignore"] == ["lm_head", "model.layers.1.mlp.down_proj"]
    again = as_json("eval", "out", "--data", "a.txt")["loss"]
    assert again == pytest.approx(loss["fp8"], rel=0.02)


@pytest.mark.slow
def test_a_fused_site_stays_wide_as_a_whole_and_transformers_agrees(reference, cli):
    from tests.inference.test_nvfp4_files import their_loss

    write_reciter(Path("in"))
    flags = ["--out", "out", "--dtype", "nvfp4", "--data", "a.txt"]
    outcome = cli("export", "in", *flags, "--max-shift", "3%")
    assert "for --max-shift:\n" in outcome.out and "mlp.gate_up in layer 1\n" in outcome.out
    ignored = json.loads(Path("out/config.json").read_text())["quantization_config"]["ignore"]
    assert {f"model.layers.1.mlp.{x}_proj" for x in ("gate", "up", "down")} <= {*ignored}
    tokens = list(LETTERS.encode()) * 4
    assert their_loss("out", tokens) == pytest.approx(reference.loss("in", tokens), rel=0.05)


def test_the_interval_is_that_of_a_paired_t_test():
    rises = np.random.default_rng(0).normal(0.1, 0.05, 12)
    before, after = (RowLosses([np.array([2 + x, 2]) for x in own]) for own in (0 * rises, rises))
    shift = Shift.between(before, after)
    assert shift[1:] == pytest.approx(scipy.stats.ttest_1samp(rises / 4, 0).confidence_interval())
    assert shift.surely_above(shift.low - 1e-9) and not shift.surely_above(shift.low)


@pytest.mark.parametrize("bend", [1 / 8, 1, 8])
def test_the_search_is_short_even_if_the_estimates_are_far_off(bend):
    left, tried = np.linspace(1, 0, 201), []

    def measure(count):
        tried.append(count)
        return Shift(*[0.1 * left[count] ** bend] * 3)

    count = mending.fewest_wide(left, (0, 0.1), 0.05, measure)
    assert 0.1 * left[count] ** bend <= 0.05 and len(tried) <= (1 if bend == 1 else 10)


@pytest.mark.parametrize("characters", [300, 40_000])
def test_sites_are_chosen_on_other_rows_than_those_reported(tmp_path, characters):
    source, rng = open_source(str(write_model(tmp_path / "in"))), np.random.default_rng(0)
    (tmp_path / "a.txt").write_text("".join(rng.choice(list(LETTERS), characters)))
    rows = ExportRows.of(source, str(tmp_path / "a.txt"))
    tuning, reported = ({x.tobytes() for x in own.rows} for own in (rows.tuning, rows.reported))
    assert tuning and reported and not tuning & reported


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(
            (["--dtype=fp8", f"--max-shift={x}"], "such as 0.02 or 2%")
            for x in ["-1", "nan", "2%%", "x"]
        ),
        (["--max-shift", "2%"], "no effect without --dtype"),
        (["--dtype", "nvfp4", "--adapter"], "Drop one"),
        (["--dtype", "nvfp4", "--data", "no.txt"], "no.txt"),
    ],
)
def test_bad_flags_write_nothing(cli, tmp_path, flags, cause):
    write_model(tmp_path / "in")
    refused(cli("export", "in", "--out", "out", *flags), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_failure_while_it_measures_leaves_nothing(cli, tmp_path, monkeypatch):
    def interrupted(*_):
        raise OSError(12, "Cannot allocate memory")

    write_model(tmp_path / "in")
    Path("a.txt").write_text(prose(48))
    monkeypatch.setattr(mending, "choose", interrupted)
    assert cli("export", "in", "--out", "out", "--dtype", "nvfp4", "--data", "a.txt").code == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "in"]
