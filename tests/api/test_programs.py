"""The API in processes of its own: a script, and a notebook's kernel."""

import base64
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _with_the_tests_compiles(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ["FP8TRAIN_TEST_COMPILES"])
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def test_a_script_changes_meshes_gets_notices_and_is_left_as_it_was(corpus, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, Path(__file__).with_name("program.py"), corpus]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("note: this model has no chat template") == 2
    assert all(line.startswith("note: ") for line in done.stderr.splitlines()), done.stderr


def test_the_example_notebook_shows_a_bar_and_a_curve(needs, tmp_path):
    notebook = needs(module="nbformat").read(ROOT / "examples/notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    needs(module="nbclient").execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]

    (bar,) = (x["text/html"] for x in shown if "text/html" in x)
    assert '<progress value="120" max="120">' in bar and "val_loss" in bar
    assert not any("/120" in output.get("text", "") for output in outputs)
    (picture,) = (base64.b64decode(x["image/png"]) for x in shown if "image/png" in x)
    (tmp_path / "curve.png").write_bytes(picture)
    pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))
    assert (pixels == (31, 119, 180)).all(-1).any(0).mean() > 0.7  # The curve spans the picture.
    assert any(x.get("text/plain") == "[' three.', ' eight.']" for x in shown), shown[-4:]
