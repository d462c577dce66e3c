"""`Task`: all that the step, the loop and the tools know of what a run learns."""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from fp8train.config.schema import Config
from fp8train.data.dataset import Dataset
from fp8train.data.sources import Begun
from fp8train.data.tokenizer import Tokenizer

Means = Callable[[Iterator[tuple[np.ndarray, np.ndarray]]], dict[str, float]]
"""The model's mean scores on batches of rows, each with the count of its targets."""


class Task(abc.ABC):
    """One kind of training. Only `backend` and `model` import JAX, so `prepare` needs none."""

    unit: ClassVar[str]  # what a step's speed is counted in
    attends: ClassVar[bool] = False  # whether its model has attention
    scored_in_float32: ClassVar[bool] = False  # whatever the recipe that trains it
    first_sites: ClassVar[tuple[str, ...]] = ()  # those that read the data: no input gradient
    row_length: int
    classes: int | None  # a row's numbers are below this

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def open(
        self, tokenizer: Tokenizer, begun: Begun | None, mesh: Mapping[str, int]
    ) -> tuple[Dataset, Config]:
        """The data, and the config with what follows from the data filled in.

        All processes of a run call it together. `begun` describes the run that is resumed.
        `mesh` has the sizes of the axes over which a batch must split.
        """

    def text_format(self, data: Any) -> Any:
        """The `TextFormat` in which the model reads text, if it does."""
        return None

    @abc.abstractmethod
    def backend(self, recipe: Any, device: Any, devices: int) -> Any:
        """The `Backend` for its model, on so many of these devices."""

    @abc.abstractmethod
    def model(self, recipe: Any, backend: Any, key: Any) -> Any:
        """A new model: an NNX module with `loss`, `scores` and `scored_share`."""

    @abc.abstractmethod
    def evaluate(self, data: Any, rows: int, means: Means) -> dict[str, float]:
        """The scores to log, from held-out batches of so many `rows`."""

    @abc.abstractmethod
    def source_line(self, source: dict[str, Any]) -> str:
        """One entry of the data's `describe`, in words."""

    @abc.abstractmethod
    def facts(self, data: Any, tokens: int) -> tuple[str, list[tuple[str, str]], str]:
        """What the run's first lines add about the model, about the data, and about a batch."""
