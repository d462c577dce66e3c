"""One module for each objective, named as `objective.name` names it. Needs no JAX."""

from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.plugins import check_protocol
from fp8train.config.registry import OBJECTIVES
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.training.classification import Classification
from fp8train.training.objective import Objective


def register_objective(
    name: str, cls: type[Objective], config: type[ObjectiveConfig] = ObjectiveConfig
) -> None:
    """Let `objective.name=NAME` select an objective.

    Args:
        name: what the config calls it.
        cls: a subclass of `Objective`.
        config: a frozen dataclass that extends `ObjectiveConfig` with the objective's own keys.
    """
    if not (isinstance(config, type) and issubclass(config, ObjectiveConfig)):
        raise UsageError(f"the config of the objective {name} must extend ObjectiveConfig.")
    check_protocol(f"the objective {name}", cls, Objective)
    OBJECTIVES.add(name, cls)
    ObjectiveConfig.variants[name] = config


def objective_of(config: Config) -> Objective:
    """Return the objective that `config` selects. `model=mlp` has one of its own."""
    if hasattr(config.model, "kind"):
        return Classification(config)
    return OBJECTIVES.find(config.objective.name, "objective.name")(config)
