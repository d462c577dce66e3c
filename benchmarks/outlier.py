"""Plants an outlier that ruins FP8 and leaves the model's function as it is."""

from pathlib import Path

from fp8train.config.compose import load_config
from fp8train.sharding.devices import local_mesh
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import Progress
from fp8train.training.checkpoint.store import CheckpointWriter
from fp8train.training.inputs import open_data
from fp8train.training.origin import first_state, manifest_of
from fp8train.training.step import Program


def plant(folder: Path, overrides: list[str], layer: int) -> None:
    """Write, for `init_from`, the first weights of this config with one huge row.

    The row is in the layer's down projection. Its unit is silenced, so it adds nothing to the
    output, and gets no gradient. But under one scale, the rest of the matrix rounds to zero.
    """
    config, data = open_data(load_config([*overrides, "precision=bf16"]))
    program = Program(config, local_mesh((1, 1)))
    packer, manifest = Packer(program), manifest_of(program, data)
    weights = packer.pack(first_state(program, packer, manifest) or program.init())["weights"]
    for name in ("layers.mlp.gate", "layers.mlp.up"):
        weights[name] = weights[name].at[layer, :, 0].set(0)
    weights["layers.mlp.down"] = weights["layers.mlp.down"].at[layer, 0].set(1e7)
    folder.mkdir(parents=True)
    writer = CheckpointWriter(folder.absolute(), config.checkpoint, packer, manifest)
    writer.save(packer.unpack({"weights": weights}), Progress(0, data.start()))
    writer.close()
