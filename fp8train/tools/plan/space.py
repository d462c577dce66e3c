"""The ways to run a config: mesh, rules, remat and accumulation. Needs no JAX."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import yaml

from fp8train.config.combinations import check_combinations
from fp8train.config.mesh import MeshShape, Rules
from fp8train.config.schema import Config
from fp8train.errors import UsageError

REMATS = ("none", "dots", "attention", "full")
MAX_DEVICES = 2**17

LONG_ROW = 8192
"""Only for rows of more tokens does `plan` try the "context" axis, and `model.remat=attention`."""

_SHORTEST_PART = 2048  # tokens of a row, on each device of that axis

REMEDIES = ("optimizer.compact=true", "optimizer.offload=true", "lora.rank=16")
"""The ways to save memory that `plan` tries if nothing fits. Those that change least come first."""


class Candidate(NamedTuple):
    """One way to run a config."""

    shape: MeshShape
    rules: str
    remat: str
    accumulate: int

    @property
    def devices(self) -> int:
        return self.shape.size

    def settings(self) -> dict[str, Any]:
        others = {"rules": self.rules, "remat": self.remat, "accumulate": self.accumulate}
        return {"mesh": str(self.shape), **others}


@dataclass(frozen=True)
class Space:
    """A resolved config, and which of its settings may change. None leaves one to the search."""

    config: Config
    rules: Mapping[str, Rules]  # the sets to try, by name. Of equal ones, the first is kept.
    mesh: MeshShape | None = None
    remat: str | None = None
    accumulate: int | None = None

    @property
    def remats(self) -> bool:
        """Whether the model has the setting `remat`."""
        return hasattr(self.config.model, "remat")

    @property
    def experts(self) -> int:
        """How many experts a layer has. A dense model's MLP counts as one."""
        return getattr(self.config.model, "experts", None) or 1

    @property
    def contexts(self) -> list[int]:
        """The sizes of the "context" axis to try."""
        length = self.config.seq_len
        if length <= LONG_ROW:
            return [1]
        try:
            check_combinations(dataclasses.asdict(self.config) | {"mesh": "{context:2}"})
        except UsageError:
            return [1]
        return [n for n in _divisors(length) if length // n >= _SHORTEST_PART]

    @property
    def remedies(self) -> tuple[str, ...]:
        """The `REMEDIES` that could help. With frozen weights there is nothing left to save."""
        return () if self.config.lora.rank else REMEDIES

    def with_override(self, override: str) -> "Space":
        """Return this space with one setting changed, which is given as SECTION.KEY=VALUE."""
        key, _, text = override.partition("=")
        return replace(self, config=self.config.having({key: yaml.safe_load(text)}))

    def with_precision(self, section: dict[str, Any]) -> "Space":
        """Return this space under another recipe, in whose type any frozen weights are held."""
        config = replace(self.config, precision=section, lora=self.config.lora.following())
        return replace(self, config=config)

    def configure(self, candidate: Candidate) -> Config:
        """Return the config with the candidate's settings."""
        values = {"mesh": str(candidate.shape), "accumulate": candidate.accumulate}
        remat = {"model.remat": candidate.remat} if self.remats else {}
        return self.config.having({**values, **remat, "rules": self.rules[candidate.rules]})

    def splits(self, candidate: Candidate) -> dict[str, tuple[str, ...]]:
        """Return the mesh axes that really split each logical axis: as many as divide it."""
        rules, mesh = self.rules[candidate.rules], candidate.shape.axes
        sizes = self._axis_sizes() | {"batch": self.config.batch_size // candidate.accumulate}
        sizes["experts"] = self.experts
        return {axis: rules.split(axis, size, mesh) for axis, size in sizes.items()}

    def parts(self, candidate: Candidate) -> dict[str, int]:
        """Return into how many shards each logical axis is split."""
        size = candidate.shape.axes.__getitem__
        return {axis: math.prod(map(size, x)) for axis, x in self.splits(candidate).items()}

    def rows(self, candidate: Candidate) -> int:
        """Return how many rows of a microbatch lie on one device."""
        return self.config.batch_size // candidate.accumulate // self.parts(candidate)["batch"]

    def candidates(self, devices: int) -> list[Candidate]:
        """List each distinct candidate that keeps every device busy, or that the user chose."""
        runnable = [x for x in self._layouts(devices) if not self._batch_fault(x)]
        layouts = [x for x in runnable if self._uses_every_device(x)]
        distinct: dict[Any, Candidate] = {}
        for layout in layouts or (runnable if self.mesh else []):
            distinct.setdefault((layout.accumulate, *self.parts(layout).values()), layout)
        tried = [x for x in REMATS if x != "attention" or self.config.seq_len > LONG_ROW]
        remats = ["none"] if not self.remats else [self.remat] if self.remat else tried
        return [layout._replace(remat=remat) for remat in remats for layout in distinct.values()]

    def device_counts(self) -> Iterator[int]:
        """Yield the counts of devices for which there is a candidate, in rising order."""
        sizes, free = self._axis_sizes(), replace(self, mesh=None)
        by_model = _divisors(math.gcd(sizes["heads"], sizes["mlp"]))
        axes = itertools.product(_divisors(self.config.batch_size), self.contexts, by_model)
        counts = set(map(math.prod, axes))
        return (n for n in sorted(counts) if n <= MAX_DEVICES and free.candidates(n))

    def require_candidates(self, devices: int) -> list[Candidate]:
        """List the candidates, or raise a `UsageError` that says why there are none."""
        if found := self.candidates(devices):
            return found
        if self.mesh:
            raise UsageError(self._batch_fault(next(self._layouts(devices))))
        batch = f"batch_size={self.config.batch_size}"
        batch += f" in accumulate={self.accumulate} microbatches" * ((self.accumulate or 1) > 1)
        counts = list(self.device_counts())
        near = [n for n in counts if n < devices][-1:] + [n for n in counts if n > devices][:1]
        sizes = self._axis_sizes()
        split = f"the width of {sizes['mlp']}"
        if "heads" in self.config.model.axis_sizes:
            split = f"the {sizes['heads']} key-value heads and the MLP's width of {sizes['mlp']}"
        rows = f'"context" the rows, into parts of at least {_SHORTEST_PART:,} tokens, '
        length = self._nearest_length(devices) if self.config.seq_len > LONG_ROW else None
        fixes = [*(f"devices={n}" for n in near), *[f"seq_len={length}"] * bool(length)]
        raise UsageError(
            f'no mesh can use devices={devices} with {batch}: "data" must divide the batch, '
            f'{rows * bool(length or self.contexts[1:])}and "model" {split}. Use '
            f"{' or '.join(fixes)}, or a batch_size that is a multiple of "
            f"{self._fewest_rows(devices)}."
        )

    def _nearest_length(self, devices: int) -> int | None:
        """Return the nearest `seq_len` at which the "context" axis gives a candidate, if any."""
        own = self.config.seq_len
        near = {own // n * n + step for n in _divisors(devices) for step in (0, n)} - {0}
        for length in sorted(near, key=lambda n: (abs(n - own), n)):
            config = replace(self.config, seq_len=length, mesh=None)
            if replace(self, config=config).candidates(devices):
                return length
        return None

    def _fewest_rows(self, devices: int) -> int:
        """Return the smallest batch that has a candidate. Tensor parallelism needs fewer rows."""
        sizes = [rows * (self.accumulate or 1) for rows in _divisors(devices)]
        spaces = (replace(self, config=replace(self.config, batch_size=n)) for n in sizes)
        return next((x.config.batch_size for x in spaces if x.candidates(devices)), sizes[-1])

    def _layouts(self, devices: int) -> Iterator[Candidate]:
        counts = [self.accumulate] if self.accumulate else _divisors(self.config.batch_size)
        for shape in [self.mesh] if self.mesh else self._shapes(devices):
            for rules in self.rules:
                yield from (Candidate(shape, rules, "none", count) for count in counts)

    def _shapes(self, devices: int) -> Iterator[MeshShape]:
        """Yield the meshes to try. A replica is one of the two smallest sets of whole nodes."""
        config, card = self.config, self.config.hardware
        # A frozen weight in bf16; or a weight, its gradient and two moments.
        each = 2 if config.lora.rank else 7 if config.optimizer.compact else 16
        state = each * config.model.matrix_parameters
        nodes = (n for n in _divisors(devices)[:-1] if n % (card.gpus_per_node or devices) == 0)
        groups = [n for n in nodes if state / n < card.memory_bytes]
        for group, c in itertools.product((devices, *groups[:2]), self.contexts):
            for e in _divisors(math.gcd(group // c, self.experts)) if group % c == 0 else ():
                rest, others = group // c // e, (devices // group, e, c)
                yield from (MeshShape(rest // m, m, *others) for m in _divisors(rest))

    def _batch_fault(self, x: Candidate) -> str | None:
        return self.rules[x.rules].batch_fault(self.config.batch_size, x.accumulate, x.shape.axes)

    def _uses_every_device(self, candidate: Candidate) -> bool:
        splits = self.splits(candidate)
        busy = {*splits["batch"], *splits["length"], *(set(splits["heads"]) & set(splits["mlp"]))}
        return all(name in busy for name, size in candidate.shape.axes.items() if size > 1)

    def _axis_sizes(self) -> dict[str, int]:
        model = self.config.model
        sizes = {field.name: model.width for field in dataclasses.fields(Rules)}
        return sizes | model.axis_sizes | dict.fromkeys(("sequence", "length"), self.config.seq_len)


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
