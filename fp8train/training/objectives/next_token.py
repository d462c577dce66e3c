"""The objective of pretraining and of supervised fine-tuning."""

from typing import Any

from fp8train.training.objective import Objective
from fp8train.training.objectives import register_objective


class NextToken(Objective):
    """The cross-entropy of each scored token, given the tokens before it."""

    def loss(self, model: Any, batch: Any, share: Any) -> Any:
        return model(batch).mean(share)


register_objective("next_token", NextToken)
