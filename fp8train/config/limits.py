"""The largest sizes that a config may ask for. Each lies well above any real run's."""

from typing import Annotated

from fp8train.config.parse import Range
from fp8train.errors import UsageError


def _up_to(limit: int) -> Range:
    return Range(lambda n: 1 <= n <= limit, f"from 1 to {limit:,}")


Layers = Annotated[int, _up_to(2**12)]
Heads = Annotated[int, _up_to(2**12)]
Width = Annotated[int, _up_to(2**16)]
Features = Annotated[int, _up_to(2**20)]  # inside an MLP, or of an image
Vocabulary = Annotated[int, _up_to(2**24)]
Length = Annotated[int, _up_to(2**24)]  # of a row, in tokens
BatchSize = Annotated[int, _up_to(2**24)]
Microbatches = Annotated[int, _up_to(2**16)]
Experts = Annotated[int, _up_to(2**12)]
Rank = Annotated[int, _up_to(2**12)]  # of an adapter
Tokens = Annotated[int, _up_to(10**17)]  # of a whole run

PARAMETERS = 10**13
STEP_TOKENS = 2**30
STEPS = 2**31 - 1


def refuse_above(limit: int, found: float, what: str, fix: str) -> None:
    """`what` has a {} for the figure."""
    if found > limit:
        figure = f"{found:,.0f}" if found < 1e18 else f"{found:.2g}"
        raise UsageError(f"{what.format(figure)}, and the limit is {limit:,}. {fix}")
