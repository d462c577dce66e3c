"""Three ways to write a token into the KV cache, and three to insert a prompt that wraps around.

    python -m benchmarks.cache_writes             times them on this machine's devices
    python -m benchmarks.cache_writes --h100      compiles them for 8 H100s, with no GPU
    python -m benchmarks.cache_writes --show NAME prints one's optimized program

All must first give the keys and values that a NumPy loop gives. On GPUs the cache has the full
size of Google's JetStream.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from fp8train.analysis.target import compile_only_mesh
from fp8train.config.compose import load_config
from fp8train.decode import cache, ring
from fp8train.decode.engine import RULES
from fp8train.decode.in_place import cache_faults
from fp8train.precision.lowering import Lowering
from fp8train.sharding.devices import local_mesh
from fp8train.sharding.layout import Layout
from fp8train.telemetry.console import say, say_table

FULL, SMALL, CHECKED = (96, 40, 2048, 128), (8, 8, 512, 64), (3, 8, 16, 4)
REPEATS = 16
Array = jax.Array


def token_by_index(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return whole.at[:, :, cursor].set(token[:, :, 0])


def token_by_mask(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, whole.shape, 2) == cursor, token, whole)


def token_by_slice(whole: Array, token: Array, slot: Array, cursor: Array) -> Array:
    return ring.write_token(whole, token, cursor)


def _columns(whole: Array, prompt: Array, cursor: Array) -> Array:
    return (cursor - prompt.shape[1] + jnp.arange(prompt.shape[1])) % whole.shape[2]


def prompt_by_heads(whole: Array, prompt: Array, slot: Array, cursor: Array) -> Array:
    heads, columns = jnp.arange(whole.shape[1])[:, None], _columns(whole, prompt, cursor)[None]
    return whole.at[slot, heads, columns].set(prompt, unique_indices=True)


def prompt_by_transpose(whole: Array, prompt: Array, slot: Array, cursor: Array) -> Array:
    columns = _columns(whole, prompt, cursor)
    return whole.at[slot, :, columns].set(prompt.swapaxes(0, 1), unique_indices=True)


WAYS: dict[str, tuple[str, Callable[..., Array]]] = {
    "indexed-set": ("token", token_by_index),
    "iota-mask": ("token", token_by_mask),
    "dynamic-update-slice": ("token", token_by_slice),
    "head-indices": ("prompt", prompt_by_heads),
    "transpose": ("prompt", prompt_by_transpose),
    "scatter": ("prompt", ring.insert_prompt),
}


def argument_shapes(layout: Layout, kind: str, shape: tuple[int, ...], dtype: Any) -> list[Any]:
    """Keys and values, their updates, the slot and the cursor. A prompt is half the ring."""

    def array(size: tuple[int, ...], axes: Any, dtype: Any = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(size, dtype, sharding=layout.sharding(axes, size))

    slots, heads, capacity, dim = shape
    update = (slots, heads, 1, dim) if kind == "token" else (heads, capacity // 2, dim)
    index = array((), (), jnp.int32)
    return [
        [array(shape, cache.AXES)] * 2,
        [array(update, cache.AXES[-len(update) :])] * 2,
        index,
        index,
    ]


def compiled(layout: Layout, name: str, shape: Any, dtype: Any, repeats: int = 1) -> Any:
    kind, way = WAYS[name]
    shapes = argument_shapes(layout, kind, shape, dtype)

    def write(wholes: list[Array], updates: list[Array], slot: Array, cursor: Array) -> Any:
        for step in range(repeats):
            pairs = zip(lax.optimization_barrier(wholes) if step else wholes, updates, strict=True)
            wholes = [way(whole, update, slot, cursor + step) for whole, update in pairs]
        return wholes

    jitted = layout.jit(write, donate_argnums=0, out_shardings=shapes[0][0].sharding)
    return jitted.lower(*shapes).compile()


def check(layout: Layout, name: str, dtype: Any) -> None:
    """Against a loop, with a cursor that makes the prompt wrap."""
    kind, slot, cursor = WAYS[name][0], 1, 3
    rng = np.random.default_rng(0)
    shapes = argument_shapes(layout, kind, CHECKED, dtype)
    wholes, updates = jax.tree.map(lambda x: rng.uniform(0, 200, x.shape).astype(dtype), shapes[:2])
    wanted = [whole.copy() for whole in wholes]
    for whole, update in zip(wanted, updates, strict=True):
        if kind == "token":
            whole[:, :, cursor] = update[:, :, 0]
        for back in range(1, update.shape[1] + 1) if kind == "prompt" else ():
            whole[slot, :, cursor - back] = update[:, -back]
    found = compiled(layout, name, CHECKED, dtype)(
        wholes, updates, np.int32(slot), np.int32(cursor)
    )
    for part, a, b in zip(("keys", "values"), found, wanted, strict=True):
        if np.asarray(a).tobytes() != b.tobytes():
            raise SystemExit(f"{name} gives the wrong {part}")


def microseconds(layout: Layout, name: str, shape: Any, dtype: Any) -> float:
    """The median over rounds. A program holds many writes, or its launch would hide them."""
    program = compiled(layout, name, shape, dtype, REPEATS)
    shapes = argument_shapes(layout, WAYS[name][0], shape, dtype)
    wholes, *rest = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype, device=x.sharding), shapes)
    rounds = []
    for _ in range(8):
        began = time.perf_counter()
        for _ in range(10):
            wholes = program(wholes, *rest)
        jax.block_until_ready(wholes)
        rounds.append((time.perf_counter() - began) / (10 * REPEATS))
    return 1e6 * statistics.median(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--h100", action="store_true", help="compile for 8 H100s, and time nothing")
    parser.add_argument("--show", choices=WAYS, help="print this way's optimized program")
    parser.add_argument("--fp8", action="store_true", help="a cache of E4M3, not of bfloat16")
    args = parser.parse_args()
    here = Layout(local_mesh((1, jax.device_count())), RULES)
    mesh: Mesh = compile_only_mesh(load_config().hardware, (1, 8)) if args.h100 else here.mesh
    layout, device = Layout(mesh, RULES), mesh.devices.flat[0]
    numbers = cache.FP8 if args.fp8 else cache.BF16
    dtype = cache.holder(numbers, Lowering.for_device(device))
    shape = SMALL if device.platform == "cpu" else FULL
    build = functools.partial(compiled, layout, shape=shape, dtype=dtype)
    if args.show:
        say(build(args.show).as_text())
        return

    for name in WAYS:
        check(here, name, dtype)
    how = "Read from a compile for" if args.h100 else "Measured on"
    say(f"All six give the same keys and values. {how} {mesh.size} x {device.device_kind},")
    say(f"jax {jax.__version__}: keys and values of {' x '.join(map(str, shape))} in {numbers}.\n")
    rows = []
    for name, (kind, _) in WAYS.items():
        program = build(name)
        faults = cache_faults(program, argument_shapes(layout, kind, shape, dtype)[0])
        spent = "-" if args.h100 else f"{microseconds(layout, name, shape, dtype):,.0f}"
        rows.append([kind, name, spent, f"no: {', '.join(faults)}" if faults else "yes"])
    say_table(["writes", "by", ">microseconds", "in place"], rows)


if __name__ == "__main__":
    main()
