"""The Dockerfile and its pins. `launch/try_image.sh` builds the image, and runs it."""

import io
import itertools
import json
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT


@pytest.fixture(scope="module")
def steps(needs):
    source = io.BytesIO((ROOT / "Dockerfile").read_bytes())
    parsed = needs(module="dockerfile_parse").DockerfileParser(fileobj=source).structure
    return [(s["instruction"], s["value"]) for s in parsed if s["instruction"] != "COMMENT"]


def build_context():
    """The files that `.dockerignore` lets through."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    everything, *allowed, compiled = (line for line in lines if not line.startswith("#"))
    assert (everything, compiled) == ("*", "**/__pycache__")
    assert all(line.startswith("!") and "*" not in line for line in allowed)  # for buildah
    found = (path for line in allowed for path in (ROOT / line[1:], *(ROOT / line[1:]).rglob("*")))
    return {path.relative_to(ROOT) for path in found if "__pycache__" not in path.parts}


def pins(device):
    lines = (ROOT / f"launch/requirements/{device}.txt").read_text().split()
    return dict(line.split("==") for line in lines)


def test_the_pins_satisfy_the_project():
    """If this fails, run launch/requirements/pin.sh."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cpu, cuda = pins("cpu"), pins("cuda")
    names = ("tensorboard", "wandb", "mlflow", "s3", "gcs")
    extras = [project["optional-dependencies"][x] for x in names]
    for text in itertools.chain(project["dependencies"], *extras):
        wanted = Requirement(text)
        assert cpu[canonicalize_name(wanted.name)] in wanted.specifier
    assert cpu.items() < cuda.items() and not any("nvidia" in name for name in cpu)
    assert cuda["jax-cuda13-plugin"] == cuda["jax"] and "nvidia-nccl-cu13" in cuda


def test_the_dockerfile_keeps_its_rules(steps, needs):
    needs("shellcheck")
    script = "\n".join(value for name, value in steps if name == "RUN")
    subprocess.run(["shellcheck", "--shell=sh", "-"], input=script, text=True, check=True)

    last = dict(steps)
    assert last["USER"] == "1000:1000"
    assert json.loads(last["ENTRYPOINT"]) == ["tini", "--", "fp8train"]  # No shell eats signals.
    assert json.loads(last["VOLUME"]) == ["/workspace/runs", "/workspace/data", "/cache"]
    assert "ADD" not in last and not any("TOKEN" in value for _, value in steps)
    dependencies = next(n for n, (_, value) in enumerate(steps) if "--requirement" in value)
    copied = [value.split()[0] for name, value in steps[:dependencies] if name == "COPY"]
    assert copied == ["launch/requirements"]


def test_the_build_sees_all_of_the_package_and_nothing_else():
    context = build_context()
    files = (path for top in ("fp8train", "configs") for path in (ROOT / top).rglob("*.*"))
    assert {path.relative_to(ROOT) for path in files if path.suffix != ".pyc"} < context
    tops = {"fp8train", "configs", "launch", "pyproject.toml", "README.md", "LICENSE"}
    assert {path.parts[0] for path in context} == tops
