"""What a run's folder holds at one moment, and which checkpoints its mirror should then keep."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fp8train.config.schema import CheckpointConfig
from fp8train.runs.checkpoint.store import KEEP, list_checkpoints
from fp8train.runs.folder import CONTENTS
from fp8train.runs.mirror.index import MirroredCheckpoint, MirrorIndex
from fp8train.runs.mirror.lineage import mark_of, rollbacks_of
from fp8train.runs.scores import Scores

Checkpoints = dict[int, MirroredCheckpoint]


@dataclass(frozen=True)
class FolderSnapshot:
    """A run's folder between two of its changes, so that the guard's rules suit the checkpoints."""

    config: CheckpointConfig
    marks: dict[int, str]  # of its checkpoints, by step
    kept: frozenset[int]  # the steps that are kept for good
    pruned: frozenset[int]  # those that this job has pruned
    rollbacks: list[int]
    scores: Scores
    texts: dict[str, bytes]  # the files at its top, which are small, and may be replaced
    others: list[str]  # the files in its folders, which stay as they are or grow

    @classmethod
    def take(cls, run: Path, config: CheckpointConfig, pruned: Collection[int]) -> "FolderSnapshot":
        found, every = list_checkpoints(run), config.keep_every
        kept = (
            n for n, x in found.items() if (x / KEEP).exists() or (every and n and not n % every)
        )
        inner = (path for name in CONTENTS for path in sorted((run / name).rglob("*")))
        return cls(
            config,
            {step: mark_of(path) for step, path in found.items()},
            frozenset(kept),
            frozenset(pruned),
            rollbacks_of(run),
            Scores.read(run),
            {name: (run / name).read_bytes() for name in CONTENTS if (run / name).is_file()},
            [path.relative_to(run).as_posix() for path in inner if path.is_file()],
        )

    @property
    def newest(self) -> int:
        return max(self.marks, default=-1)

    @property
    def precious(self) -> set[int]:
        """The steps for which no later checkpoint can stand in."""
        return {*self.kept, *self._best(self.marks)}

    def still_valid(self, index: MirrorIndex) -> Checkpoints:
        """Select the mirror's checkpoints that the run has neither rolled back nor saved anew."""
        since = min(self.rollbacks[len(index.rollbacks) :], default=index.newest)
        return {
            step: x
            for step, x in index.checkpoints.items()
            if (self.marks[step] == x.mark if step in self.marks else step <= since)
        }

    def retained(self, held: Checkpoints, wanted: Collection[int]) -> Checkpoints:
        """Prune as the run does. Other runs have `wanted` some steps to be kept.

        The folder may lack a checkpoint that it never pruned, since a restore fetches only some.
        And one that it has pruned stays until the mirror has its replacement.
        """
        caught_up = self.marks.keys() <= held.keys()
        quota = {*sorted(held)[-self.config.keep :], *self._best(held)}
        stay = {*self.marks, *wanted, *(quota - self.pruned if caught_up else quota)}
        return {
            step: x._replace(kept=x.kept or step in self.kept)
            for step, x in held.items()
            if x.kept or step in stay
        }

    def _best(self, among: Collection[int]) -> list[int]:
        return [step] if self.config.best and (step := self.scores.best(among)) else []
