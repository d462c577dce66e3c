"""The largest sizes that a config may ask for. Each lies well above any real run's."""

from typing import Annotated

from fp8train.config.parse import between
from fp8train.errors import UsageError

MOST_LAYERS = 2**12
Layers = Annotated[int, between(1, MOST_LAYERS)]
Heads = Annotated[int, between(1, 2**12)]
Width = Annotated[int, between(1, 2**16)]
Features = Annotated[int, between(1, 2**20)]  # inside an MLP, or of an image
Vocabulary = Annotated[int, between(1, 2**24)]
Length = Annotated[int, between(1, 2**24)]  # of a row, in tokens
BatchSize = Annotated[int, between(1, 2**24)]
Microbatches = Annotated[int, between(1, 2**16)]
ExpertCount = Annotated[int, between(1, 2**12)]
TokenCount = Annotated[int, between(1, 10**17)]  # of a whole run

PARAMETERS = 10**13
STEP_TOKENS = 2**30
STEPS = 2**31 - 1


def refuse_above(limit: int, found: float, what: str, fix: str) -> None:
    """Refuse a figure above its limit. `what` says what was `found`, and has a {} for it."""
    if found > limit:
        figure = f"{found:,.0f}" if found < 1e18 else f"{found:.2g}"
        raise UsageError(f"{what.format(figure)}, and the limit is {limit:,}. {fix}")
