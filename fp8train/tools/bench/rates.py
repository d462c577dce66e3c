"""Measures the rates that `plan` assumes, one at a time, on this machine's devices."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from fp8train.config.mesh import Rules
from fp8train.kernels.attention_forms import CUDNN, cudnn_attention
from fp8train.kernels.choice import Call
from fp8train.kernels.trials.choosing import Judge
from fp8train.parallel.devices import arrange, has_fp8_units
from fp8train.parallel.layout import Layout
from fp8train.tools.bench.timing import interleave

_HEAD, _GROUP = 128, 4
_BURST = 100  # calls in one timing on a GPU: long enough for it to slow to its power limit


def measure_rates(mesh: Mesh, rounds: int, dim: int | None = None) -> dict[str, float]:
    """Measure one device's rates, in FLOPs or bytes a second. What it lacks is left out."""
    device = mesh.devices.flat[0]
    on_gpu = device.platform == "gpu"
    dim, alone = dim or (8192 if on_gpu else 512), Layout(arrange([device], (1, 1)), Rules())

    def rate(work: float, function: Callable[..., Any], *arrays: jax.Array) -> float:
        runs = {"": lambda: function(*arrays)}
        return work / statistics.median(interleave(runs, rounds, _BURST if on_gpu else 1)[""])

    def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        # Real numbers draw more power than zeros do, and so run slower.
        return jax.random.normal(jax.random.key(0), shape).astype(dtype)

    matmul = alone.jit(lambda a, b: jnp.einsum("ik,jk", a, b, preferred_element_type="bfloat16"))
    square, long = normal(dim, dim), normal(4 * dim, dim)
    rates = {"bf16": rate(2 * dim**3, matmul, square, square)}
    if has_fp8_units(device):
        narrow = square.astype(jnp.float8_e4m3fn)
        rates["fp8"] = rate(2 * dim**3, matmul, narrow, narrow)
    q, k = normal(1, dim, 8, _GROUP, _HEAD), normal(1, dim, 8, _HEAD)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, k)]
    trial = Call(CUDNN, (*shapes, None, None), (("window", None),))
    if on_gpu and not Judge(device).verdicts([trial])[CUDNN.name].fault:
        both = alone.jit(lambda q, k, v, g: jax.vjp(cudnn_attention, q, k, v, None, None)[1](g)[:3])
        rates["attention"] = rate((2 + 5) * q.size * dim, both, q, k, k, q)
    rates["memory"] = rate(2 * long.nbytes, alone.jit(jnp.negative), long)
    if mesh.size > 1:
        whole = jax.NamedSharding(mesh, jax.P())
        rows = long[: len(long) // mesh.size * mesh.size]
        shards = jax.device_put(rows, jax.NamedSharding(mesh, jax.P(mesh.axis_names)))
        sent = rows.nbytes * (mesh.size - 1) / mesh.size
        rates["link"] = rate(sent, jax.jit(lambda x: x, out_shardings=whole), shards)
    return rates
