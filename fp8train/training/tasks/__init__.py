"""Tasks: what a run learns. Each has its data, its model and its scores. Needs no JAX."""

from fp8train.config.schema import Config
from fp8train.training.tasks.classifier import Classifier
from fp8train.training.tasks.language_model import LanguageModel
from fp8train.training.tasks.task import Task


def task_of(config: Config) -> Task:
    """The task that the config's model is for."""
    return Classifier(config) if hasattr(config.model, "kind") else LanguageModel(config)
