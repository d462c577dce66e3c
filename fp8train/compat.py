"""Hides the differences between the supported versions of JAX, and our uses of private APIs."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import numpy as np


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in params:  # before jax 0.11
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def mosaic_gpu() -> Any:
    """Import Mosaic GPU on first use: it is slow to load, and not every build of jaxlib has it."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def load_tile(ref: Any, layout: Any) -> jax.Array:
    """Inside a Mosaic GPU kernel, load all of `ref` in the given register layout."""
    index = [()] if jax.__version_info__ < (0, 11) else []
    return mosaic_gpu().load(ref, *index, layout=layout, optimized=False)


def store_scattered(ref: Any, x: jax.Array) -> None:
    """Inside a Mosaic GPU kernel, store `x`, even if a warp writes only parts of sectors."""
    if jax.__version_info__ < (0, 12):
        ref[...] = x
    else:
        mosaic_gpu().store(ref, x, optimized=False)


def ptx_of_each(instruction: str, x: jax.Array, layout: Any) -> jax.Array:
    """Inside a Mosaic GPU kernel, apply a PTX instruction to each element of a float32 array."""
    gpu, llvm = mosaic_gpu(), importlib.import_module("jaxlib.mlir.dialects.llvm")

    def one(value: Any, _: Any) -> Any:
        return llvm.inline_asm(value.type, [value], f"{instruction} $0, $1;", "=f,f")

    result = gpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    inline = gpu.inline_mgpu(arg_types=(layout,), return_type=result)
    return inline(lambda _, array: array.foreach(one, create_array=True))(x)


def regrouped(
    arrays: Sequence[jax.Array], order: Sequence[int], shape: tuple[int, ...], old: Any, new: Any
) -> jax.Array:
    """Inside a Mosaic GPU kernel, make an array in the layout `new` of values that each thread has.

    `order` counts through a thread's values of `arrays`, which have the layout `old`.
    """
    ir, vector = (importlib.import_module(f"jaxlib.mlir.{x}") for x in ("ir", "dialects.vector"))

    def regroup(_: Any, *given: Any) -> Any:
        width, layout = given[0].layout.vector_length, new.to_mgpu()
        held, size = [x for array in given for x in array.registers.flat], layout.vector_length
        values = [vector.extract(held[at // width], [], [at % width]) for at in order]
        kind = ir.VectorType.get((size,), given[0].mlir_dtype)
        registers = [vector.from_elements(kind, run) for run in _runs(values, size)]
        return _of_registers(given[0], registers, shape, layout, given[0].is_signed)

    result = mosaic_gpu().ShapeDtypeStruct(shape, arrays[0].dtype, layout=new)
    inline = mosaic_gpu().inline_mgpu(arg_types=(old,) * len(arrays), return_type=result)
    return inline(regroup)(*arrays)


def ptx_of_words(
    programs: Sequence[str], taken: int, x: jax.Array, layout: Any, result: Any
) -> jax.Array:
    """Inside a Mosaic GPU kernel, run PTX on each thread's 32-bit words of `x`.

    From each `taken` words, each of the `programs` makes one word of the `result`, which is one of
    Mosaic's `ShapeDtypeStruct`s.
    """
    ir, vector, llvm = (
        importlib.import_module(f"jaxlib.mlir.{x}")
        for x in ("ir", "dialects.vector", "dialects.llvm")
    )
    utils = importlib.import_module("jax.experimental.mosaic.gpu.utils")

    def run(_: Any, given: Any) -> Any:
        word, new = ir.IntegerType.get_signless(32), result.layout.to_mgpu()
        kind = ir.VectorType.get((new.vector_length,), utils.dtype_to_ir_type(result.dtype))
        had, has = (utils.bitwidth(own) // 32 for own in (given.registers.flat[0].type, kind))
        held = (utils.bitcast(own, ir.VectorType.get((had,), word)) for own in given.registers.flat)
        words = [vector.extract(own, [], [at]) for own in held for at in range(had)]
        rules = ",".join(["=r", *"r" * taken])
        made = [
            llvm.inline_asm(word, own, text, rules)
            for own in _runs(words, taken)
            for text in programs
        ]
        joined = (
            vector.from_elements(ir.VectorType.get((has,), word), own) for own in _runs(made, has)
        )
        registers = [utils.bitcast(own, kind) for own in joined]
        return _of_registers(given, registers, result.shape, new, utils.is_signed(result.dtype))

    return mosaic_gpu().inline_mgpu(arg_types=(layout,), return_type=result)(run)(x)


def _runs(values: list[Any], size: int) -> list[list[Any]]:
    return [values[at : at + size] for at in range(0, len(values), size)]


def _of_registers(like: Any, registers: list[Any], shape: Any, layout: Any, signed: Any) -> Any:
    """Build one of Mosaic's own arrays, as `like` is."""
    held = np.fromiter(registers, object).reshape(layout.registers_shape(shape))
    return type(like)(_registers=held, _layout=layout, _is_signed=signed)


def ptx(instruction: str) -> None:
    """Inside a Mosaic GPU kernel, emit a PTX instruction that has no operands in registers."""
    ir, llvm = (importlib.import_module(f"jaxlib.mlir.{x}") for x in ("ir", "dialects.llvm"))

    @mosaic_gpu().inline_mgpu()
    def emit(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], instruction, "", has_side_effects=True)

    emit()


def mosaic_mixes_fp8_formats() -> bool:
    """Return whether a Mosaic GPU kernel can multiply E5M2 by E4M3."""
    return jax.__version_info__ >= (0, 11, 2)


def pallas_triton() -> Any:
    """Import Pallas's Triton backend on first use: it is deprecated, so a later jax may lack it."""
    return importlib.import_module("jax.experimental.pallas.triton")


def cudnn_on(capability: str) -> AbstractContextManager[Any]:
    """Have JAX check cuDNN's attention against this compute capability, and not a local GPU's."""
    module = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    return mock.patch.object(
        module, "check_compute_capability", lambda least: float(capability) >= float(least)
    )


def cudnn_needs_a_device() -> bool:
    """Return whether XLA refuses to compile any call of cuDNN for a GPU that is not there."""
    return jax.__version_info__ >= (0, 12)


def coordination_store() -> Any:
    """Return the key-value store of `jax.distributed`, by the private path that Orbax uses too."""
    return importlib.import_module("jax._src.distributed").global_state.client


def lengthen_orbax_barriers(seconds: int) -> None:
    """Set how long a process waits for the others in a save. Orbax fixes that at 5 minutes."""
    for name in ("_src.multihost", "experimental.v1._src.synchronization"):
        module: Any = importlib.import_module(f"orbax.checkpoint.{name}.multihost")
        module._DEFAULT_BARRIER_TIMEOUT = seconds


def cached_programs_can_use_gloo() -> bool:
    """Return whether cached CPU programs work across processes. On jax 0.12.1 they deadlock."""
    return jax.__version_info__ < (0, 11)
