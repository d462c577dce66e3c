"""JAX's cache of compiled programs, which all of a run's processes must use alike, or none."""

import contextlib
import secrets
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from fp8train.compat import cached_programs_can_use_gloo
from fp8train.errors import warn
from fp8train.files import default_cache_dir
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.compiler import compiler_options

_FOLDER, _ENABLED = "jax_compilation_cache_dir", "jax_enable_compilation_cache"
_THRESHOLDS = (
    "jax_persistent_cache_min_compile_time_secs",
    "jax_persistent_cache_min_entry_size_bytes",
)


def keep_compiles() -> None:
    """Turn the cache on in our folder, unless the user has given it one."""
    if not jax.config.values[_FOLDER]:
        jax.config.update(_FOLDER, str(default_cache_dir() / "xla"))
        compilation_cache.reset_cache()


def agree_on_cache(mesh: Mesh) -> None:
    """Turn the cache off wherever it would hang a run of several processes."""
    if current_group().count == 1:
        return
    if mesh.devices.flat[0].platform != "cpu":
        share_or_drop_cache(mesh)
    elif not cached_programs_can_use_gloo():
        _turn_off()


def share_or_drop_cache(mesh: Mesh) -> None:
    """Turn the cache off, in whichever folder, unless all processes find what process 0 keeps.

    On GPUs they split a compile's tuning among them. So one that misses a program would wait for
    ever for one that has found it.
    """
    group = current_group()
    folders = group.gather(jax.config.values[_ENABLED] and jax.config.values[_FOLDER])
    found = group.gather(_finds_the_leaders_program(mesh)) if any(folders) else []
    if blind := next((index for index, hit in enumerate(found) if index and not hit), None):
        warn(
            f"compiled programs are not kept, since {group.name(blind)} does not find those of "
            f"process 0 in {folders[blind] or folders[0]}. Either the hosts do not share that "
            "folder, or their cards or XLA_FLAGS differ."
        )
        _turn_off()


def _turn_off() -> None:
    jax.config.update(_ENABLED, False)
    compilation_cache.reset_cache()


def _finds_the_leaders_program(mesh: Mesh) -> bool:
    """Whether this process finds in its cache a new program that process 0 has just compiled."""
    group, events = current_group(), []

    def probe(x: jax.Array) -> jax.Array:
        return -x

    def note(event: str, **_: Any) -> None:
        events.append(event)

    probe.__name__ = group.decide(lambda: f"probe_{secrets.token_hex(8)}")
    x = jax.ShapeDtypeStruct((), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    options = compiler_options(mesh.devices.flat[0].platform, "local")
    with contextlib.ExitStack() as stack:
        for name in _THRESHOLDS:
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, 0)
        jax.monitoring.register_event_listener(note)
        stack.callback(jax.monitoring.unregister_event_listener, note)
        with group.leader_first():
            jax.jit(probe, compiler_options=options).lower(x).compile()
    group.meet()
    if group.leads:
        for path in Path(jax.config.values[_FOLDER] or "").glob(f"jit_{probe.__name__}-*"):
            path.unlink()
    return "/jax/compilation_cache/cache_hits" in events
