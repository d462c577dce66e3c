"""The objective of `model=mlp`: labelling images, which by default are MNIST's."""

import functools
import math
from dataclasses import replace
from typing import Any

from fp8train.config.model import MLPConfig
from fp8train.config.schema import Config
from fp8train.data.images import Images
from fp8train.data.tokenizer import Tokenizer
from fp8train.parallel.cluster.group import current_group
from fp8train.training.objective import Means, Objective

HUB_MNIST = "ylecun/mnist"


class Classification(Objective):
    """The cross-entropy of each image's label. A row is an image's pixels, and then its label."""

    unit, attends, scored_in_float32, first_sites = "images", False, True, ("dense.0",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.model, MLPConfig)
        self._mlp = config.model

    def loss(self, model: Any, batch: Any, share: Any) -> Any:
        loss = self.scores(model, batch)["loss"].mean() * share
        return loss, {"loss": loss}

    def scores(self, model: Any, rows: Any) -> dict[str, Any]:
        from fp8train.models.loss import cross_entropy

        logits, labels = model(rows[:, :-1].astype("float32") / 255)[:, None], rows[:, -1:]
        hits = (logits.argmax(axis=-1) == labels).astype("float32")
        return {"loss": cross_entropy(logits, labels), "accuracy": hits}

    def whole_loss(self, model: Any, batch: Any, share: Any, arrays: dict[str, Any]) -> Any:
        return self.loss(model, batch, share)

    @property
    def row_length(self) -> int:
        return self._mlp.features + 1

    @property
    def classes(self) -> int:
        return self._mlp.classes

    def text_format(self, data: Any) -> None:
        return None

    def open(
        self, tokenizer: Tokenizer, begun: object = None, mesh: object = None
    ) -> tuple[Images, Config]:
        config = self.config
        with current_group().leader_first():  # It fills the cache, which the others then only read.
            data = Images(config.data.path or HUB_MNIST, self._mlp, config.seed)
        each_epoch = config.eval.every or math.ceil(data.size / config.batch_size)
        return data, replace(config, eval=replace(config.eval, every=each_epoch))

    def backend(self, device: Any, devices: int) -> Any:
        from fp8train.precision.backend import Backend

        return Backend.plain(device)

    @functools.cached_property
    def blueprint(self) -> Any:
        from fp8train.models.mlp import MLPBlueprint

        return MLPBlueprint(self._mlp, self.recipe)

    def evaluate(self, data: Images, rows: int, means: Means) -> dict[str, float]:
        train, test = (means(data.whole_split(split, rows)) for split in ("train", "test"))
        validation = {f"val_{name}": x for name, x in test.items()}
        return validation | {"train_accuracy": train["accuracy"]}

    def source_line(self, source: dict[str, Any]) -> str:
        line = "{path}: {train_images:,} images, {test_images:,} held out; {epochs:.3g} epochs"
        return line.format(**source)

    def facts(self, data: Images, tokens: int) -> tuple[str, list[tuple[str, str]], str]:
        return "", [], f"{self.config.batch_size} images"
