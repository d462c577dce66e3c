"""Maps the logical axes that a model names onto the mesh."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fp8train.config.mesh import MeshShape, Rules
from fp8train.errors import UsageError, warn
from fp8train.parallel.compiler import Kind, compiler_options

Axes = tuple[str | None, ...]
"""An array's logical axes, by their names in `Rules`. None is never split."""

_active: contextvars.ContextVar["Layout | None"] = contextvars.ContextVar("layout", default=None)


class OfGroups(str):
    """A logical axis with one element for each group. It may be too short to split, unremarked."""


class Layout:
    """A mesh, and the rules that place arrays on it.

    If `strict`, its programs on a CPU skip no rounding, and so agree with each other.
    """

    def __init__(self, mesh: Mesh, rules: Rules, *, strict: bool = False) -> None:
        self.mesh, self.strict = mesh, strict
        self.rules = rules
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._noticed: set[tuple[str, int]] = set()

    def __str__(self) -> str:
        return str(MeshShape(**self.mesh.shape))

    @property
    def row_axes(self) -> tuple[str, ...]:
        """The mesh axes that cut each row into parts."""
        return self._split("length", 0, False) or ()

    def sharding(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        """Return an array's sharding. `axes` name its last dimensions, so layers need no name."""
        self._check_distinct(axes)
        padded = (None,) * (len(shape) - len(axes)) + axes
        sizes = zip(padded, shape, strict=True)
        spec = [self._split(a, size, "experts" in axes) if a else None for a, size in sizes]
        if "experts" in axes and "hidden" in axes:
            self._keep_experts_whole(spec, padded, shape)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def check_batch(self, batch_size: int, accumulate: int) -> None:
        """Refuse a batch whose microbatches do not split over the first of its mesh axes."""
        if fault := self.rules.batch_fault(batch_size, accumulate, self.mesh.shape):
            raise UsageError(fault)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the layout of every `constrain` that is traced inside."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def jit(self, function: Callable[..., Any], kind: Kind | None = None, **options: Any) -> Any:
        """Apply `jax.jit` under this layout, with the compiler options of its devices."""
        chosen = compiler_options(self.mesh.devices.flat[0].platform, kind, strict=self.strict)
        return jax.jit(self.active()(function), compiler_options=chosen, **options)

    def _split(self, axis: str, size: int, of_experts: bool) -> tuple[str, ...] | None:
        """Return the mesh axes that split `axis`, with a notice if one does not divide `size`."""
        wanted, used = (
            self.rules.split(axis, n, self.mesh.shape, of_experts=of_experts) for n in (0, size)
        )
        named = axis == "experts" or bool(getattr(self.rules, axis, ()))
        asked = named and not isinstance(axis, OfGroups)
        if used != wanted and asked and (axis, size) not in self._noticed:
            self._noticed.add((axis, size))
            warn(
                f'the "{axis}" axis, of size {size}, does not split evenly on mesh={self}, '
                f'so it is replicated over mesh axis "{wanted[len(used)]}".',
                once=True,
            )
        return used or None

    def _keep_experts_whole(self, spec: list[Any], axes: Axes, shape: Sequence[int]) -> None:
        """Have the devices that would split each expert's "hidden" axis share out the experts.

        XLA gathers and scatters along an array's first axis, and would transpose it for another.
        """
        experts, hidden = axes.index("experts"), axes.index("hidden")
        both = (*(spec[experts] or ()), *(spec[hidden] or ()))
        if shape[experts] % math.prod(self.mesh.shape[name] for name in both) == 0:
            spec[experts], spec[hidden] = both or None, None

    def _check_distinct(self, axes: Axes) -> None:
        owners: dict[str, str] = {}
        for axis in filter(None, axes):
            for name in getattr(self.rules, axis, ()):
                if name in owners:
                    raise UsageError(
                        f'rules.{owners[name]} and rules.{axis} both use mesh axis "{name}", '
                        "but they are axes of one array. Move one, or set it to []."
                    )
                owners[name] = axis


def active_layout() -> Layout | None:
    return _active.get()


@contextlib.contextmanager
def no_layout() -> Iterator[None]:
    """Trace what is inside as for one device: it runs on a shard, within a `shard_map`."""
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)


def shard_count(axis: str, size: int) -> int:
    """Return into how many parts the active layout splits a logical axis of this size."""
    layout = _active.get()
    return size // layout.sharding((axis,), (size,)).shard_shape((size,))[0] if layout else 1


def constrain(x: jax.Array, axes: Axes | None) -> jax.Array:
    """Pin the sharding of `x`. With no active layout, or no axes, the compiler chooses."""
    layout = _active.get()
    if layout is None or axes is None:
        return x
    return jax.lax.with_sharding_constraint(x, layout.sharding(axes, x.shape))
