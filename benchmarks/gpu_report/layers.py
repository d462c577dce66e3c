"""Single layers: attention over packed rows, a dense layer, and RMSNorm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fp8train
from benchmarks.gpu_report.setting import Rows, Setting
from benchmarks.gpu_report.steps import beside_bf16, timed
from fp8train.kernels.attention_forms import CUDNN, MASKED_CUDNN, forms_for
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.parallel.compiler import compiler_options
from fp8train.tools.bench.timing import interleave


def attention(setting: Setting) -> Rows:
    """Both passes of our kernel, beside cuDNN's causal ones, which know no documents."""
    shape, rounds, device = setting.size.attention, setting.size.rounds, jax.devices()[0]
    kernels = Kernels.choose("pallas" if device.platform == "cpu" else "auto", device)
    best = next(iter(forms_for(device, kernels, shape[-1], "bfloat16", packed=True)), None)
    if best is None or best is MASKED_CUDNN:
        yield "packed attention", f"not timed: the {device.device_kind} does not run our kernel"
        return
    q, g = jax.random.normal(jax.random.key(0), (2, *shape), jnp.bfloat16)
    k, v = jax.random.normal(jax.random.key(1), (2, *shape[:3], shape[-1]), jnp.bfloat16)

    def run(form: Kernel, documents: int | None) -> Callable[[], Any]:
        def passes(q: Any, k: Any, v: Any, g: Any, reach: Any) -> Any:
            attend = functools.partial(kernels.run, form, window=None)
            y, pullback = jax.vjp(lambda *x: attend(*x, None, reach), q, k, v)
            return y, pullback(g)

        places = jnp.broadcast_to(jnp.arange(shape[1]), shape[:2])
        reach = None if documents is None else places % (shape[1] // documents)
        jitted = jax.jit(passes, compiler_options=compiler_options(device.platform))
        return functools.partial(jitted, q, k, v, g, reach)

    ours = {"one document a row": run(best, 1), "seven documents a row": run(best, 7)}
    library = {"cuDNN": run(CUDNN, None)} if kernels.on_gpu else {}
    seconds = interleave(ours | library, rounds, burst=rounds)
    for name in ours:
        speed = library and np.median(seconds["cuDNN"] / seconds[name])
        shown = f"{speed:.2f} x the speed of cuDNN's causal" if library else "interpreted"
        yield f"packed attention, {name}", shown


def dense_and_norm(setting: Setting) -> Rows:
    size = setting.size
    yield from timed(setting, f"dense {size.dim}", beside_bf16(""), size.dim)
    x, gain = jax.random.normal(jax.random.key(0), size.norm, jnp.bfloat16), jnp.ones(size.norm[1])
    functions: dict[str, Callable[..., Any]] = {
        kernel: functools.partial(fp8train.rms_norm, kernel=kernel) for kernel in ("xla", "pallas")
    }
    every = functions | {"copy": lambda x, gain: jnp.copy(x)}
    runs = {name: functools.partial(jax.jit(f), x, gain) for name, f in every.items()}
    seconds = interleave(runs, size.rounds, burst=5 * size.rounds)
    for kernel in functions:
        share = np.median(seconds["copy"] / seconds[kernel])
        yield f"rms_norm {size.norm}: {kernel}", f"{share:.0%} of a copy's bandwidth"
