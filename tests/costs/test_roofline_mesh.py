"""`roofline` on a mesh: against counts on paper, and against the HLO that XLA partitions."""

import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

from fp8train import roofline, roofline_and_grad
from fp8train.parallel.devices import local_mesh
from fp8train.tools.verify.hlo import instructions

MESH = AbstractMesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
N = 256
X = jax.ShapeDtypeStruct((N, N), "float32")
MATRIX, DOT = 4 * N * N, 2 * N**3
SHARD = MATRIX // 4
RING = [(i, (i + 1) % 4) for i in range(4)]


def scatter(x):
    return lax.psum_scatter(x, "data", tiled=True)


def exchange(x):
    return lax.all_to_all(x, "data", 1, 0, tiled=True)


@pytest.mark.parametrize(
    ("collective", "kind", "payload", "sent", "hops"),
    [
        (lambda x: lax.psum(x, "data"), "all-reduce", SHARD, 2 * SHARD * 3 / 4, 6),
        (lambda x: lax.pmax(x, "data"), "all-reduce", SHARD, 2 * SHARD * 3 / 4, 6),
        (lambda x: lax.all_gather(x, "data"), "all-gather", MATRIX, 3 * SHARD, 3),
        (scatter, "reduce-scatter", SHARD, SHARD * 3 / 4, 3),
        (exchange, "all-to-all", SHARD, SHARD * 3 / 4, 1),
        (lambda x: lax.ppermute(x, "data", RING), "collective-permute", SHARD, SHARD, 1),
    ],
)
def test_each_explicit_collective(collective, kind, payload, sent, hops):
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    found = roofline(collective, MESH, **specs)(X)[1]
    assert found.collective_bytes == {kind: payload}
    assert (found.interconnect_bytes, found.interconnect_hops) == ({"data": sent}, {"data": hops})
    assert roofline(jax.shard_map(collective, mesh=MESH, **specs))(X)[1] == found


def test_a_sum_over_two_axes_sends_what_one_ring_would():
    found = roofline(lambda x: lax.psum(x, ("data", "model")), MESH, P(), P())(X)[1]
    assert found.interconnect_bytes == {"model": MATRIX, "data": MATRIX * 3 / 4}
    assert sum(found.interconnect_bytes.values()) == 2 * MATRIX * 7 / 8


def test_a_device_does_its_share():
    shape, found = roofline(jnp.matmul, MESH, (P("data"), P(None, "model")))(X, X)
    assert (shape.shape, found.flops, found.collective_bytes) == ((N, N), DOT / 8, {})
    assert found.peak_hbm_bytes == MATRIX / 4 + MATRIX / 2 + MATRIX / 8


def test_fsdp_gathers_the_weight_and_scatters_its_gradient():
    def layers(x, ws):
        return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

    shapes = jax.ShapeDtypeStruct((8 * N, N), "float32"), jax.ShapeDtypeStruct((5, N, N), "float32")
    _, forward, backward = roofline_and_grad(layers, MESH, (P("data"), P(None, "data")))(*shapes)
    assert forward.collective_bytes == {"all-gather": 5 * MATRIX}
    assert backward.collective_bytes == {"all-gather": 5 * MATRIX, "reduce-scatter": 5 * MATRIX}
    assert (forward.flops, backward.flops) == (5 * 2 * DOT, 2 * 5 * 2 * DOT)


def mlp(x, up, down):
    return jax.nn.relu(x @ up) @ down


@pytest.mark.parametrize(
    ("function", "in_specs", "out_specs"),
    [
        (mlp, (P("data"), P(None, "model"), P("model")), P("data")),
        (lambda x, w: x.T @ w, (P("data"), P("data")), P()),
        (jnp.matmul, (P("data"), P(None, "data")), P(None, "data")),
        (lambda x: x * 2, (P("data", "model"),), P(None, "model")),
        (lambda x: x + 1, (P("data"),), P(None, "data")),
        (lambda x: jax.nn.softmax(x), (P("data", "model"),), P("data", "model")),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 4), (1, 4), "VALID"), (P("data"),), P()),
        (lambda x: x.reshape(8, -1, N).sum(0), (P("data"),), P()),
        (lambda x: jnp.linalg.cholesky(x, symmetrize_input=False), (P("data"),), P("data")),
    ],
)
def test_the_collectives_are_those_that_xla_adds(function, in_specs, out_specs):
    mesh, shapes = local_mesh((4, 2)), [X] * len(in_specs)
    placed = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (in_specs, out_specs))
    jitted = jax.jit(function, in_shardings=placed[0], out_shardings=placed[1])
    compiled = collections.Counter()
    for op in instructions(jitted.lower(*shapes).compile().as_text()):
        if op.collective:
            compiled[op.collective] += op.runs * sum(array.bytes for array in op.payload)
    assert compiled
    assert roofline(function, MESH, in_specs, out_specs)(*shapes)[1].collective_bytes == compiled
    assert roofline(jitted)(*shapes)[1].collective_bytes == compiled


def test_an_array_is_gathered_once_and_only_if_it_is_used_whole():
    def whole(x):
        return lax.with_sharding_constraint(x, P())

    twice = roofline(lambda x: (jnp.sin(whole(x)), jnp.cos(whole(x))), MESH, P("data"))
    assert twice(X)[1].collective_bytes == {"all-gather": MATRIX}
    assert not roofline(lambda x, y: whole(x) * y, MESH, P("data"))(X, X)[1].collective_bytes


def test_a_real_mesh_with_explicit_axes_and_arrays_that_carry_their_sharding():
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    x = jax.device_put(jnp.ones((N, N)), jax.NamedSharding(mesh, P("data")))
    assert roofline(jnp.matmul, mesh, (P("data"), P()))(X, X)[1].flops == DOT / 4
    assert roofline(jnp.matmul)(x, X)[1].flops == DOT / 4
    by_terms = (P(None, "data"), P("data"))
    annotated = functools.partial(jnp.matmul, out_sharding=P("data"))
    mapped = jax.shard_map(
        lambda x, w: scatter(x @ w), mesh=mesh, in_specs=by_terms, out_specs=P("data")
    )
    for function in (jnp.matmul, annotated, mapped):
        found = roofline(function, mesh, by_terms, P("data"))(X, X)[1]
        assert (found.flops, found.collective_bytes) == (DOT / 4, {"reduce-scatter": MATRIX})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_specs": P("data")}, "Pass mesh too"),
        ({"mesh": MESH, "in_specs": P("dta")}, "names dta, but the mesh is"),
        ({"mesh": MESH, "in_specs": P(None, None, "data")}, "more entries than its array's 2 axes"),
        ({"mesh": MESH, "in_specs": (P(), P())}, "is no prefix of"),
        ({"mesh": AbstractMesh((3,), ("x",)), "out_specs": P("x")}, "cannot split 256"),
    ],
)
def test_specs_that_cannot_work(options, message):
    with pytest.raises(ValueError, match=message):
        roofline(jnp.sin, **options)(X)
