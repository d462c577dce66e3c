"""`guard.jsonl`: what the guard found and did. A resumed run takes its rules from here."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from fp8train.errors import UsageError, first_line
from fp8train.files import write_atomically
from fp8train.parallel.cluster.group import current_group
from fp8train.tracking.tensors import Rule, Suspect

FILE = "guard.jsonl"
Action = Literal["warned", "stopped", "recovered"]


@dataclass(frozen=True)
class Entry:
    """One line of the journal: the trouble that the guard found, and what it did."""

    step: int
    since: int  # the step at which the trouble began
    action: Action
    message: str
    fp8: bool | None  # whether FP8 is the cause; None if unknown
    checkpoint: int  # the last one from before the trouble; 0 is the run's start
    suspects: tuple[Suspect, ...] = ()
    rules: tuple[Rule, ...] = ()  # added to `precision.per_layer`

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"suspects": [suspect.as_json() for suspect in self.suspects]}


class Journal:
    """A run's `guard.jsonl`, as a list of entries."""

    def __init__(self, run: Path) -> None:
        self._path = run / FILE
        self.entries: list[Entry] = []
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    fields = json.loads(line)
                    suspects = tuple(map(Suspect.from_json, fields["suspects"]))
                    own = {"suspects": suspects, "rules": tuple(fields["rules"])}
                    self.entries.append(Entry(**fields | own))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                if line.endswith(b"\n"):  # A last line that was cut short is left out.
                    raise UsageError(
                        f"{self._path}, line {number}, is not an action of the guard: "
                        f"{first_line(error)}. Restore the file, or delete the line."
                    ) from error

    def add(self, entry: Entry) -> None:
        """Append an entry and save the file.

        A resumed run may meet the same trouble again. It is written down once.
        """
        if entry.rules or entry not in self.entries:
            self.entries.append(entry)
            lines = (json.dumps(each.as_json()) + "\n" for each in self.entries)
            if current_group().leads:
                write_atomically(self._path, "".join(lines))

    def rules(self) -> tuple[Rule, ...]:
        return tuple(rule for entry in self.entries for rule in entry.rules)
