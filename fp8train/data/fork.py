"""Records the point at which a branched run took over its parent's data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fork:
    """How far the parent run had read its data when this run branched from it.

    Sources are under the branch's names. The default is that of a run with no parent.
    """

    mixed_from: dict[str, int] = field(default_factory=dict)
    """How many rows each source had given when this mixture began. Shares count from there."""

    shuffled_as: dict[str, str] = field(default_factory=dict)
    """The name that seeds each source's shuffle, if it had another name in the parent."""

    other_tokens: int = 0
    """The tokens that the run has trained on, but that no source's rows count."""
