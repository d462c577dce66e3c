"""What a run starts from: another run's checkpoint, a pretrained model, or the seed."""

import dataclasses
from pathlib import Path

import jax

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.hub import ModelFiles
from fp8train.models import portable
from fp8train.models.huggingface import Safetensors
from fp8train.sharding.placement import put
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import Manifest
from fp8train.training.checkpoint.restore import start_from
from fp8train.training.checkpoint.store import list_checkpoints
from fp8train.training.state import TrainState
from fp8train.training.step import Program


def check_origin(config: Config) -> None:
    """Refuse a pretrained model's broken files before the data is tokenized."""
    if not (config.run_dir and list_checkpoints(Path(config.run_dir).expanduser())):
        _pretrained(config)


def first_state(program: Program, packer: Packer, manifest: Manifest) -> TrainState | None:
    """The state before step 1, or None if it comes from the seed."""
    config = program.config
    if config.init_from:
        return start_from(config.init_from, packer, manifest)
    if files := _pretrained(config):
        assert isinstance(config.model, ModelConfig)

        def read(name: str, layer: int | None) -> jax.Array:
            tensor = files(name, layer)
            return put(tensor, program.layout.sharding(portable.AXES.get(name, ()), tensor.shape))

        return packer.unpack({"weights": portable.stack(read, config.model, program.layout)})
    return None


def manifest_of(program: Program, data: Corpus | Images) -> Manifest:
    model = dataclasses.asdict(program.config.model)
    model.pop("remat", None)  # It changes how gradients are computed, not what the model is.
    model.pop("pretrained", None)  # A model's folder may move, as a corpus may.
    return Manifest({"model": model} | data.identity(), dict(program.config.precision), {})


def _pretrained(config: Config) -> Safetensors | None:
    model = config.model
    if isinstance(model, ModelConfig) and model.pretrained and not config.init_from:
        return Safetensors(ModelFiles(model.pretrained), model)
    return None
