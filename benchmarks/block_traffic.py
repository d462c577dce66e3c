"""The bytes that one `llama_8b` block moves outside its matmuls, read from compiles for an H100.

A GPU kernel is charged its operands and its results. The forward and the backward pass both count;
attention's own kernels, which all contenders share, do not. It needs the cuda extra.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen import fp8_ops

from fp8train.analysis.hlo import Instruction, instructions
from fp8train.analysis.target import compile_only_mesh
from fp8train.config.compose import load_config
from fp8train.config.schema import ModelConfig
from fp8train.kernels import norm
from fp8train.kernels.choice import Kernels
from fp8train.models.attention import blockwise_attention, cudnn_attention, cudnn_compiles
from fp8train.models.layers import rope
from fp8train.models.transformer import Block
from fp8train.numerics.formats import E4M3
from fp8train.numerics.observation import measure
from fp8train.numerics.quantize import quantize
from fp8train.precision.lowering import Lowering
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.sharding.compiler import compiler_options

CONFIG = load_config(["model=llama_8b"])
MESH = compile_only_mesh(CONFIG.hardware, (1, 1))
_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "transpose")


def kernels_of(function: Callable[..., Any], *shapes: Any) -> list[Instruction]:
    placed = jax.NamedSharding(MESH, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), shapes)
    compiled = jax.jit(function, compiler_options=compiler_options("gpu")).lower(*shapes).compile()
    found = instructions(compiled.as_text() or "")
    return [x for x in found if x.opcode in _KERNEL_OPCODES and not x.is_matmul and x.depth == 0]


def moved(kernel: Instruction) -> int:
    return sum(array.bytes for array in (*kernel.operands, *kernel.results))


def both_passes(block: Callable[[Any, jax.Array], jax.Array]) -> Callable[..., Any]:
    def run(state: Any, x: jax.Array, g: jax.Array) -> Any:
        y, pullback = jax.vjp(block, state, x)
        # In a real step the passes lie far apart, and XLA cannot fuse one into the other.
        y, pullback, g = jax.lax.optimization_barrier((y, pullback, g))
        return y, pullback(g)

    return run


def our_block(model: ModelConfig, kernels: Kernels, cudnn: bool) -> tuple[Callable[..., Any], Any]:
    block = nnx.eval_shape(lambda: Block(model, DelayedScaling(), nnx.Rngs(0)))
    block.set_attributes(lowering=Lowering.NATIVE, probing=False, kernels=kernels, cudnn=cudnn)
    graph, state = nnx.split(block)
    return lambda state, x: nnx.merge(graph, state)(x), state


def flax_block(model: ModelConfig, cudnn: bool) -> tuple[Callable[..., Any], Any]:
    """The same arithmetic, with Flax's FP8 op for each projection."""
    assert model.kv_heads and model.head_dim and model.mlp_width
    op, axes = fp8_ops.Fp8DirectDotGeneralOp(), (((2,), (0,)), ((), ()))
    width, dim = model.width, model.head_dim
    sizes = {
        "qkv": (width, (model.heads + 2 * model.kv_heads) * dim),
        "out": (model.heads * dim, width),
        "gate_up": (width, 2 * model.mlp_width),
        "down": (model.mlp_width, width),
    }

    def init() -> Any:
        scales = op.init(jax.random.key(0), jnp.ones((1, 1, 1)), jnp.ones((1, 1)), axes)
        return {name: (jnp.ones(size), scales) for name, size in sizes.items()}, jnp.ones(
            (2, width)
        )

    def block(state: Any, x: jax.Array) -> jax.Array:
        layers, gains = state

        def dense(name: str, x: jax.Array) -> Any:
            kernel, scales = layers[name]
            return op.apply(scales, x, kernel.astype(x.dtype), axes)

        qkv = dense("qkv", norm.reference(x, gains[0], model.norm_eps))
        qkv = qkv.reshape(*x.shape[:2], model.kv_heads, -1, dim)
        q, k = (rope(part, model.rope_theta) for part in (qkv[..., :-2, :], qkv[..., -2, :]))
        v = qkv[..., -1, :]
        mixed = cudnn_attention(q, k, v) if cudnn else blockwise_attention(q, k, v, Lowering.NATIVE)
        x += dense("out", mixed.reshape(*x.shape[:2], -1))
        gate, up = jnp.split(dense("gate_up", norm.reference(x, gains[1], model.norm_eps)), 2, -1)
        return x + dense("down", jax.nn.silu(gate) * up)

    return block, jax.eval_shape(init)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="show each GPU kernel above 30 MB")
    listing = parser.parse_args().list
    model = CONFIG.model.resolved(256)
    assert isinstance(model, ModelConfig)
    x = jax.ShapeDtypeStruct((1, 8192, model.width), jnp.bfloat16)
    cudnn = cudnn_compiles(MESH.devices.flat[0], 8192, 4, 128, "bfloat16")

    def unfused(x: jax.Array, gain: jax.Array, scale: jax.Array) -> Any:
        y = jax.lax.optimization_barrier(norm.reference(x, gain, 1e-5))  # as `Matmul` has it
        return quantize(y, scale, E4M3), measure(y, scale, E4M3)

    casts: dict[str, Callable[..., Any]] = {
        "xla": unfused,
        "pallas": functools.partial(norm.NormKernels(1e-5).cast, fmt=E4M3),
    }
    for name, cast in casts.items():
        found = kernels_of(cast, x, jnp.ones(model.width), jnp.ones(()))
        print(
            f"norm + cast + amax, {name:<7}{sum(map(moved, found)) / x.size:6.2f} bytes an element"
        )

    baseline = None
    for name, (block, state) in {
        "Flax's FP8 op": flax_block(model, cudnn),
        "kernels=xla": our_block(model, Kernels.XLA, cudnn),
        "kernels=pallas": our_block(model, Kernels.PALLAS, cudnn),
    }.items():
        found = kernels_of(both_passes(block), state, x, x)
        total = sum(map(moved, found))
        baseline = baseline or total
        print(f"block, {name:<16}{total / 1e9:6.2f} GB  {total / baseline:.2f} x", flush=True)
        for kernel in (k for k in found if listing and moved(k) > 30e6):
            types = [
                [f"{a.dtype}{list(a.shape)}" for a in side if a.bytes > 4e6]
                for side in (kernel.operands, kernel.results)
            ]
            print(f"  {moved(kernel) / 1e6:6.0f} MB  {' '.join(types[0])} -> {' '.join(types[1])}")


if __name__ == "__main__":
    main()
