"""The config's `objective` section, in the form of each objective that ships."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from fp8train.config.keys import HARMLESS, PER_HOST
from fp8train.config.limits import Length
from fp8train.config.parse import Count, NonNegative, Positive, Range, between
from fp8train.errors import UsageError


@dataclass(frozen=True)
class ObjectiveConfig:
    """The config's `objective` section. A plugin's objective may extend it with keys of its own."""

    variants: ClassVar[
        dict[str, type["ObjectiveConfig"]]
    ] = {}  # what `parse` builds, by the section's "name"
    rate_share: ClassVar[float] = 1.0  # its learning rate of `auto`, over that of a fine-tune
    reads_examples: ClassVar[bool] = False  # whether its data is pairs or prompts, and not text
    # Whether its batches are so large that `accumulate` is worked out even beside given sizes.
    accumulates: ClassVar[bool] = False

    name: str = "next_token"


@dataclass(frozen=True)
class DPOConfig(ObjectiveConfig):
    """The section of `objective=dpo`."""

    rate_share: ClassVar[float] = 0.1
    reads_examples: ClassVar[bool] = True

    beta: Positive = 0.1


@dataclass(frozen=True)
class DistillConfig(ObjectiveConfig):
    """The section of `objective=distill`."""

    teacher: Annotated[str | None, PER_HOST] = None
    teacher_weights: Literal["wide", "fp8"] = "wide"


@dataclass(frozen=True)
class GRPOConfig(ObjectiveConfig):
    """The section of `objective=grpo`. `configs/objective/grpo.yaml` says what each key means."""

    rate_share: ClassVar[float] = 0.2
    reads_examples: ClassVar[bool] = True
    accumulates: ClassVar[bool] = True

    rewards: tuple[str, ...] = ("fp8train.rewards.exact_answer",)
    reward_weights: tuple[float, ...] = ()
    reward_timeout: Annotated[Positive, HARMLESS] = 300.0
    group: Annotated[int, between(2, 4096)] = 8
    max_tokens: Length | None = None
    temperature: Annotated[float, Range(lambda x: 0.01 <= x <= 100, "from 0.01 to 100")] = 1.0
    beta: NonNegative = 0.0
    weight_cap: Annotated[float, Range(lambda x: x >= 1, "of 1 or more")] = 2.0
    slots: Annotated[Count | None, HARMLESS] = None

    def __post_init__(self) -> None:
        if not self.rewards or len(set(self.rewards)) < len(self.rewards):
            raise UsageError(
                "objective.rewards must name each function once, as in [mine.correct,mine.short]."
            )
        if len(self.reward_weights) not in (0, len(self.rewards)):
            raise UsageError(
                f"objective.reward_weights has {len(self.reward_weights)} entries, and "
                f"objective.rewards has {len(self.rewards)}. Give one weight for each."
            )


ObjectiveConfig.variants |= {"dpo": DPOConfig, "distill": DistillConfig, "grpo": GRPOConfig}
