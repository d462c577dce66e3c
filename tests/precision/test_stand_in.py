"""`fp8train.Linear` in place of `nnx.Linear`, in the steps of Flax's guide to sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import fp8train

WIDE = functools.partial(fp8train.Linear, recipe=fp8train.Wide(dtype="float32"))
FP8 = functools.partial(fp8train.Linear, dtype=jnp.float32)
RULES = (("embed", "data"), ("hidden", "model"))


class Stack(nnx.Module):
    """Layers that are made under `vmap` and run under `scan`, each split by column, then by row."""

    def __init__(self, linear, explicit, rngs):
        init = nnx.initializers.lecun_normal()
        self.explicit = explicit

        @nnx.split_rngs(splits=2)
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def create(rngs):
            up = linear(
                16,
                32,
                use_bias=True,
                kernel_init=nnx.with_partitioning(init, (None, "model")),
                bias_init=nnx.with_partitioning(nnx.initializers.normal(), ("model",)),
                rngs=rngs,
            )
            logical = {"out_sharding": ("hidden", None), "sharding_rules": RULES}
            return nnx.List([up, linear(32, 16, use_bias=True, kernel_metadata=logical, rngs=rngs)])

        self.layers = create(rngs)

    def __call__(self, x):
        out = {"out_sharding": jax.P("data", None)} if self.explicit else {}

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def forward(x, layer):
            return x + layer[1](jax.nn.relu(layer[0](x)), **out)

        return forward(x, self.layers)


def loss_of(model, x):
    return jnp.mean((model(x) - jnp.sin(x)) ** 2)


@nnx.jit
def step(model, optimizer, x):
    loss, grads, observations = fp8train.value_and_grad(loss_of)(model, x)
    optimizer.update(model, grads)
    fp8train.update_scales(model, observations)
    return loss


def train(linear, kind, shape=(2, 4)):
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model"), (kind,) * 2)):
        create = functools.partial(Stack, linear, kind is AxisType.Explicit)
        model = nnx.jit(lambda: create(nnx.Rngs(0)))()
        abstract = nnx.eval_shape(lambda: create(nnx.Rngs(0)))
        assert nnx.get_partition_spec(nnx.state(abstract, nnx.Param)) == nnx.get_partition_spec(
            nnx.state(model, nnx.Param)
        )
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        x = jax.device_put(np.float32(np.random.default_rng(0).normal(size=(8, 16))), jax.P("data"))
        return model, [float(step(model, optimizer, x)) for _ in range(10)]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_a_sharded_model_trains_as_with_flaxs_layer(kind):
    theirs, want = train(nnx.Linear, kind)
    np.testing.assert_allclose(train(WIDE, kind)[1], want, rtol=1e-4)
    ours, got = train(FP8, kind)
    np.testing.assert_allclose(got, train(FP8, AxisType.Auto, (1, 1))[1], rtol=1e-4)
    assert 1e-3 < np.abs(np.subtract(got, want)).max() < 0.02 * want[0]  # FP8's rounding
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        assert own.kernel[...].sharding.is_equivalent_to(other.kernel[...].sharding, 3)
        assert not own.kernel[...].sharding.is_fully_replicated
        assert (np.asarray(own.scale_state()["scale"]) > 0).all()


@pytest.mark.parametrize(
    ("kernel", "want"),
    [((None, "model"), ("data", None, "model")), (("model", "data"), ("data", None, None))],
)
def test_an_eager_call_follows_its_operands_shardings(kernel, want):
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))):
        init = nnx.with_partitioning(nnx.initializers.ones, kernel)
        layer = fp8train.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
        x = jax.device_put(jnp.ones((4, 3, 8)), jax.P("data"))
        y = layer(x)
        assert jax.typeof(y).sharding.spec == jax.P(*want) and (np.asarray(y) == 8).all()
        grads = nnx.grad(lambda layer: layer(x).astype("float32").sum())(layer)
        assert jax.typeof(grads.kernel[...]).sharding.spec == jax.P(*kernel)
        np.testing.assert_allclose(grads.kernel[...], 12, rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "result", "held"),
    [
        ({}, "bfloat16", "float32"),
        ({"dtype": jnp.float32, "precision": "highest"}, "float32", "float32"),
        ({"dtype": jnp.float16, "param_dtype": jnp.bfloat16}, "float16", "bfloat16"),
        ({"dtype": "bfloat16", "preferred_element_type": "float32"}, "float32", "float32"),
    ],
)
def test_flaxs_arguments_for_types(options, result, held):
    ours, theirs = (
        kind(in_features=8, out_features=4, use_bias=True, rngs=nnx.Rngs(0), **options)
        for kind in (fp8train.Linear, nnx.Linear)
    )
    np.testing.assert_array_equal(ours.kernel[...], theirs.kernel[...])
    assert (ours.in_features, ours.out_features, ours.use_bias) == (8, 4, True)
    value, grads, _ = fp8train.value_and_grad(lambda layer: layer(np.ones(8)).sum())(ours)
    assert (value.dtype, grads.kernel.dtype, grads.bias.dtype) == (result, held, held)
