"""What the kernels' tests share: inputs, formulas in NumPy, and ways to run and to compile."""

import functools

import jax
import numpy as np
import pytest

# Neither name is public in every supported version of JAX.
from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from fp8train.api.one_card import in_a_child
from fp8train.runs.settings import load_config
from fp8train.tools.verify.target import compile_only_mesh

DETECTOR = InterpretGPUParams(detect_races=True)
needs_layouts = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Mosaic's interpreter lacks layouts"
)


def assert_no_race():
    assert not get_races().races_found


def run(kernel, how, *given, **options):
    """Run the fast path with `interpret=how`, or the reference if `how` is None."""
    function = kernel.reference if how is None else functools.partial(kernel.fast, interpret=how)
    return jax.device_get(jax.jit(functools.partial(function, **options))(*given))


@functools.cache
def h100():
    return compile_only_mesh(load_config().hardware, (1, 1))


def compiled_for_h100(function, *arrays, **options):
    placed = jax.NamedSharding(h100(), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arrays)
    return jax.jit(function, **options).lower(*shapes).compile()


def for_another_card(test):
    """Run a test that compiles kernels for a B200 in a new process, since this one is an H100's."""

    @functools.wraps(test)
    def apart(**arguments):
        in_a_child(test, **arguments)

    return apart


def count_kernels(compiled):
    return compiled.as_text().count('target="mosaic_gpu')


def arrays(shape):
    """Two arrays whose magnitudes vary so widely that some values overflow, and some underflow."""
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=(2, *shape)) * 2.0 ** rng.integers(-14, 3, (2, *shape)))


def normed(x, gain):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * gain


def gated(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def swiglus_gradient(gate, up, g):
    sigmoid = 1 / (1 + np.exp(-gate))
    return np.hstack([g * up * (sigmoid + gate * sigmoid * (1 - sigmoid)), g * gate * sigmoid])


def unrotated(dq, dk, dv, cos, sin):
    """As complex numbers, the pairs of features are multiplied by the rotation's conjugate."""
    half = cos.shape[1]
    dq, dk, dv = (x.reshape(len(x), dk.shape[1] // half // 2, -1, 2, half) for x in (dq, dk, dv))
    both = np.concatenate([dq, dk], 2)
    rotated = (both[..., 0, :] + 1j * both[..., 1, :]) * (cos - 1j * sin)[:, None, None]
    return np.concatenate([np.stack([rotated.real, rotated.imag], 3), dv], 2).reshape(len(dq), -1)


def ropes_arrays(x, y, half):
    """Queries' gradients `x`, for two key heads of 64 or one of 128. `y` gives all the rest."""
    tables = (y[::-1, at : at + half].astype("float32") for at in (0, 64))
    return x, y[:, :128], y[::-1, -128:], *tables
