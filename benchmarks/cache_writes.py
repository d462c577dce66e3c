"""Three ways to write a token into the KV cache, and three to insert a prompt that wraps around.

    python -m benchmarks.cache_writes             times them on this machine's devices
    python -m benchmarks.cache_writes --h100      compiles them for 8 H100s, with no GPU
    python -m benchmarks.cache_writes --show NAME prints one's lowered and optimized programs

All must first give the keys and values that a NumPy loop gives. On GPUs the cache has the full
size of Google's JetStream. But for --h100, it needs only JAX.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from benchmarks.in_place import cache_faults
from fp8train.models import ring
from fp8train.parallel.compiler import compiler_options
from fp8train.parallel.devices import arrange

FULL, SMALL, CHECKED = (96, 40, 2048, 128), (8, 8, 512, 64), (3, 8, 16, 4)
WRITES = 16  # in a timed program: its launch would hide a single one
ROUNDS, ROUND_SECONDS = 9, 0.05


def token_by_index(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return whole.at[:, :, cursor].set(token[:, :, 0])


def token_by_mask(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, whole.shape, 2) == cursor, token, whole)


def token_by_slice(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return ring.write_token(whole, token, cursor)


def prompt_by_heads(whole: Array, prompt: Array, slot: Array, cursor: Array) -> Array:
    heads, columns = jnp.arange(whole.shape[1]), ring.columns(whole, prompt, cursor)
    return whole.at[slot, heads[:, None], columns[None]].set(prompt, unique_indices=True)


def prompt_by_transpose(whole: Array, prompt: Array, slot: Array, cursor: Array) -> Array:
    columns = ring.columns(whole, prompt, cursor)
    return whole.at[slot, :, columns].set(prompt.swapaxes(0, 1), unique_indices=True)


WAYS: dict[str, tuple[str, Callable[..., Array]]] = {
    "indexed-set": ("token", token_by_index),
    "iota-mask": ("token", token_by_mask),
    "dynamic-update-slice": ("token", token_by_slice),
    "head-indices": ("prompt", prompt_by_heads),
    "transpose": ("prompt", prompt_by_transpose),
    "scatter": ("prompt", ring.insert_prompt),
}


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values, with their heads split over the mesh."""

    mesh: Mesh
    shape: tuple[int, int, int, int]
    dtype: np.dtype

    def arguments(self, kind: str) -> list[Any]:
        """The shapes of both, their updates, the slot and the cursor. A prompt is half a ring."""

        def pair(*shape: int) -> list[jax.ShapeDtypeStruct]:
            heads = "model" if shape[-3] % self.mesh.size == 0 else None
            sharding = jax.NamedSharding(self.mesh, jax.P(*[None] * (len(shape) - 3), heads))
            return [jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding)] * 2

        slots, heads, capacity, dim = self.shape
        updates = pair(slots, heads, 1, dim) if kind == "token" else pair(heads, capacity // 2, dim)
        index = jax.ShapeDtypeStruct((), jnp.int32, sharding=jax.NamedSharding(self.mesh, jax.P()))
        return [pair(*self.shape), updates, index, index]

    def lower(self, name: str, writes: int = 1) -> jax.stages.Lowered:
        kind, way = WAYS[name]

        def write(wholes: list[Array], updates: list[Array], slot: Array, cursor: Array) -> Any:
            for step in range(writes):
                # The barrier keeps XLA from merging the writes into one pass.
                wholes = lax.optimization_barrier(wholes) if step else wholes
                pairs = zip(wholes, updates, strict=True)
                wholes = [way(whole, update, slot, cursor + step) for whole, update in pairs]
            return wholes

        shapes = self.arguments(kind)
        return jax.jit(
            write,
            donate_argnums=0,
            out_shardings=shapes[0][0].sharding,
            compiler_options=compiler_options(self.mesh.devices.flat[0].platform),
        ).lower(*shapes)

    def faults(self, name: str) -> list[str]:
        return cache_faults(self.lower(name).compile(), self.arguments("token")[0])


def each_way(function: Callable[[str], Any]) -> dict[str, Any]:
    """In threads, since nearly all of the time is XLA's compiling."""
    with ThreadPoolExecutor() as threads:
        return dict(zip(WAYS, threads.map(function, WAYS), strict=True))


def check(cache: Cache, name: str) -> None:
    """Against a loop, with a cursor that makes the prompt wrap."""
    kind, slot, cursor = WAYS[name][0], 1, 3
    rng = np.random.default_rng(0)
    shapes = cache.arguments(kind)[:2]
    wholes, updates = jax.tree.map(lambda x: rng.uniform(0, 200, x.shape).astype(x.dtype), shapes)
    wanted = [whole.copy() for whole in wholes]
    for whole, update in zip(wanted, updates, strict=True):
        if kind == "token":
            whole[:, :, cursor] = update[:, :, 0]
        else:
            for back in range(1, update.shape[1] + 1):
                whole[slot, :, cursor - back] = update[:, -back]
    found = cache.lower(name).compile()(wholes, updates, np.int32(slot), np.int32(cursor))
    for part, a, b in zip(("keys", "values"), found, wanted, strict=True):
        if np.asarray(a).tobytes() != b.tobytes():
            raise SystemExit(f"{name} gives the wrong {part}")


def microseconds(cache: Cache) -> dict[str, list[float]]:
    """For a write of keys and values, in each round. The ways take turns, on one cache."""

    def ones(shapes: Any) -> Any:
        return jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype, device=x.sharding), shapes)

    wholes = ones(cache.arguments("token")[0])
    rest = {kind: ones(cache.arguments(kind)[1:]) for kind in ("token", "prompt")}
    programs = each_way(lambda name: cache.lower(name, WRITES).compile())
    calls = dict.fromkeys(WAYS, 1)
    rounds: dict[str, list[float]] = {name: [] for name in WAYS}
    for _ in range(2 + ROUNDS):  # The first two warm up, and find how many calls fill a round.
        for name, program in programs.items():
            began = time.perf_counter()
            for _ in range(calls[name]):
                wholes = program(wholes, *rest[WAYS[name][0]])
            jax.block_until_ready(wholes)
            seconds = (time.perf_counter() - began) / calls[name]
            calls[name] = max(int(ROUND_SECONDS / seconds), 1)
            rounds[name].append(1e6 * seconds / WRITES)
    return {name: times[2:] for name, times in rounds.items()}


def eight_h100s() -> Mesh:
    from fp8train.runs.settings import load_config
    from fp8train.tools.verify.target import compile_only_mesh

    return compile_only_mesh(load_config(["hardware=h100"]).hardware, (1, 8))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--h100", action="store_true", help="compile for 8 H100s, and time nothing")
    parser.add_argument("--show", choices=WAYS, help="print this way's programs")
    parser.add_argument("--fp8", action="store_true", help="a cache of E4M3, not of bfloat16")
    args = parser.parse_args()
    here = arrange(jax.devices(), (1, jax.device_count()))
    mesh = eight_h100s() if args.h100 else here
    device, numbers = mesh.devices.flat[0], ring.FP8 if args.fp8 else ring.BF16
    on_cpu = device.platform == "cpu"
    cache = Cache(mesh, SMALL, ring.CPU_HOLDERS[numbers]) if on_cpu else Cache(mesh, FULL, numbers)
    if args.show:
        lowered = cache.lower(args.show)
        print(lowered.as_text(), lowered.compile().as_text(), sep="\n")
        return

    for name in WAYS:
        check(replace(cache, mesh=here, shape=CHECKED), name)
    how = "Read from a compile for" if args.h100 else "Measured on"
    print(f"All six give the same keys and values. {how} {mesh.size} x {device.device_kind},")
    print(f"jax {jax.__version__}: keys and values of {' x '.join(map(str, cache.shape))}", end=" ")
    print(f"in {numbers}, a prompt of {cache.shape[2] // 2}.\n")
    all_faults, rounds = each_way(cache.faults), {} if args.h100 else microseconds(cache)
    print(f"{'writes':<8}{'by':<22}{'microseconds (least to most)':<34}in place")
    for name, (kind, _) in WAYS.items():
        spent, faults = "-", all_faults[name]
        if times := rounds.get(name):
            spent = f"{statistics.median(times):,.1f} ({min(times):,.1f} to {max(times):,.1f})"
        print(f"{kind:<8}{name:<22}{spent:<34}{'no: ' + ', '.join(faults) if faults else 'yes'}")


if __name__ == "__main__":
    main()
