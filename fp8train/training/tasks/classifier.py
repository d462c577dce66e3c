"""The task of `model=mlp`: labelling images, which by default are MNIST's."""

import math
from dataclasses import asdict, replace
from typing import Any

from fp8train.config.data import DataConfig
from fp8train.config.model import MLPConfig
from fp8train.config.schema import Config
from fp8train.data.images import Images
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError
from fp8train.parallel.cluster.group import current_group
from fp8train.training.tasks.task import Means, Task

HUB_MNIST = "ylecun/mnist"


class Classifier(Task):
    """A row is an image's pixels, and then its label."""

    unit, scored_in_float32, first_sites = "images", True, ("dense.0",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.model, MLPConfig)
        self._model = config.model
        self.row_length, self.classes = config.model.features + 1, config.model.classes
        plain = asdict(DataConfig(path=config.data.path, cache_dir=config.data.cache_dir))
        given = {f"data.{key}": value != plain[key] for key, value in asdict(config.data).items()}
        given |= {"seq_len": config.seq_len != 1, "eval.prompt": config.eval.prompt}
        given |= {"unroll": config.unroll, "tokens": config.tokens}
        given |= {"kernels=pallas": config.kernels == "pallas"}
        given |= {"precision.fp8_head": config.precision.get("fp8_head")}
        for key in filter(given.get, given):
            raise UsageError(f"{key} is for text, and model=mlp reads images. Drop it.")

    def open(
        self, tokenizer: Tokenizer, begun: object = None, mesh: object = None
    ) -> tuple[Images, Config]:
        config = self.config
        with current_group().leader_first():  # It fills the cache, which the others then only read.
            data = Images(config.data.path or HUB_MNIST, self._model, config.seed)
        each_epoch = config.eval.every or math.ceil(data.size / config.batch_size)
        return data, replace(config, eval=replace(config.eval, every=each_epoch))

    def backend(self, recipe: Any, device: Any, devices: int) -> Any:
        from fp8train.precision.backend import Backend

        return Backend.plain(device)

    def model(self, recipe: Any, backend: Any, key: Any) -> Any:
        from fp8train.models.mlp import MLP

        return MLP(self._model, recipe, backend, key)

    def evaluate(self, data: Images, rows: int, means: Means) -> dict[str, float]:
        train, test = (means(data.whole_split(split, rows)) for split in ("train", "test"))
        return {f"val_{name}": x for name, x in test.items()} | {
            "train_accuracy": train["accuracy"]
        }

    def source_line(self, source: dict[str, Any]) -> str:
        line = "{path}: {train_images:,} images, {test_images:,} held out; {epochs:.3g} epochs"
        return line.format(**source)

    def facts(self, data: Images, tokens: int) -> tuple[str, list[tuple[str, str]], str]:
        return "", [], f"{self.config.batch_size} images"
