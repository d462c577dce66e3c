"""Builds one N x N dense layer on N rows, forward and backward, in each recipe and in Flax."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import fp8_ops
from jax.sharding import Mesh

from fp8train.config.mesh import Rules
from fp8train.config.schema import Config
from fp8train.kernels.choice import Kernels
from fp8train.kernels.trials import choosing
from fp8train.numerics import observation
from fp8train.parallel.devices import has_fp8_units
from fp8train.parallel.layout import Layout, constrain
from fp8train.parallel.memory import peak_bytes
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.recipe import Role, build_recipe
from fp8train.tools.bench.timing import Contender

_RULES = Rules(batch=("data",), hidden=("data",), mlp=("model",))
_AXES = MatmulAxes(("batch", None), ("hidden", "mlp"), ("batch", "mlp"))


def dense_contenders(configs: dict[str, Config], mesh: Mesh, dim: int) -> dict[str, Contender]:
    """Compile the layer under each config's recipe, and with Flax's FP8 op."""
    layout, device = Layout(mesh, _RULES), mesh.devices.flat[0]
    jit = layout.jit

    def arrays(dtype: str) -> list[jax.Array]:
        """Make the input, the weight and the output's gradient."""
        keys = jax.random.split(jax.random.key(0), len(Role))
        types = (dtype, "float32", dtype)
        normal = [jax.random.normal(keys[role], (dim, dim), types[role]) for role in Role]
        return [constrain(normal[role], _AXES.of(role)) for role in Role]

    def contender(passes: Callable[..., Any], state: Any, inputs: Any, emulated: bool) -> Contender:
        # Every result is returned, the next scales too, so that XLA can drop none of the work.
        compiled = jit(passes).lower(state, *inputs).compile()
        return Contender(lambda: compiled(state, *inputs), peak_bytes(compiled), emulated)

    contenders = {}
    for name, config in configs.items():
        recipe = build_recipe(config.precision)
        inputs = jit(recipe.wrap(lambda dtype=recipe.dtype: arrays(dtype)))()  # type: ignore[misc]
        backend = Backend.choose(config.kernels, recipe, device)
        matmul = Matmul(recipe, replace(backend, probing=False), axes=_AXES)
        matmul = _checked(matmul, layout, inputs) if matmul.microscaled else matmul
        passes, state = _passes(matmul), recipe.init()
        if state:
            state = jit(passes)(state, *inputs)[-1]
        emulated = recipe.fp8 and not matmul.native
        contenders[name] = contender(recipe.wrap(passes), state, inputs, emulated)

    op, axes = fp8_ops.Fp8DirectDotGeneralOp(), (((1,), (0,)), ((), ()))

    def flax_passes(state: Any, x: jax.Array, weight: jax.Array, g: jax.Array) -> Any:
        def layer(state: Any, x: jax.Array, weight: jax.Array) -> Any:
            return constrain(op.apply(state, x, weight.astype(x.dtype), axes), _AXES.output)  # type: ignore[arg-type]

        y, pullback = jax.vjp(layer, state, x, weight)
        state, dx, dweight = pullback(g)
        return y, constrain(dx, _AXES.input), constrain(dweight, _AXES.weight), state

    one = jnp.ones((1, 1), jnp.bfloat16)
    scales, inputs = op.init(jax.random.key(0), one, one, axes), jit(lambda: arrays("bfloat16"))()
    contenders["Flax's FP8 op"] = contender(flax_passes, scales, inputs, not has_fp8_units(device))
    return contenders


def _checked(matmul: Matmul, layout: Layout, inputs: Any) -> Matmul:
    """Replace the kernels that fail on the card, as a run does."""

    def on(kernels: Kernels) -> Matmul:
        return replace(matmul, backend=replace(matmul.backend, kernels=kernels))

    def trace(kernels: Kernels) -> None:
        jax.eval_shape(layout.active()(_passes(on(kernels))), matmul.recipe.init(), *inputs)

    judge = choosing.Judge(layout.mesh.local_devices[0])
    return on(choosing.chosen(matmul.backend.kernels, trace, judge))


def _passes(matmul: Matmul) -> Callable[..., Any]:
    observed = matmul.recipe.fp8 and matmul.recipe.observes_each_step

    def passes(state: Any, x: jax.Array, weight: jax.Array, g: jax.Array) -> Any:
        probe = jnp.zeros((len(Role), observation.SIZE)) if observed else None
        y, pullback = jax.vjp(lambda x, w, probe: matmul(x, w, state, probe), x, weight, probe)
        dx, dweight, seen = pullback(g)
        return y, dx, dweight, matmul.recipe.update(state, seen)

    return passes
