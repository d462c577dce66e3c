"""A kernel that is broken on purpose gives way to its reference."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.kernels import attention_forms as flash
from fp8train.kernels import gemm, norm
from fp8train.kernels.choice import Call
from fp8train.kernels.proof import faults
from tests.helpers import SMALL, curve

X, GAIN = jax.ShapeDtypeStruct((4096, 128), "bfloat16"), jax.ShapeDtypeStruct((128,), "float32")


def fault_of(kernel, *shapes, **options):
    call = Call(kernel, shapes, tuple(options.items()))
    return faults([call], jax.devices()[0], interpret=True, runs=True).get(kernel.name)


def broken(kernel, spoil):
    return replace(kernel, fast=lambda *arrays, **options: spoil(kernel.fast(*arrays, **options)))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda y: y * 1.03, "from its reference"),
        (lambda y: y.at[-1, -1].set(jnp.nan), "from its reference"),
        (lambda y: y.at[-1, -1].add(1.5), "1 of its results are far"),
        (lambda y: y.astype("float32"), "other shapes or types"),
        (lambda y: y.no_such_thing, "no_such_thing"),
    ],
)
def test_each_kind_of_fault_is_found(spoil, why):
    assert fault_of(norm.FORWARD, X, GAIN, eps=1e-5) is None
    assert why in fault_of(broken(norm.FORWARD, spoil), X, GAIN, eps=1e-5)


def test_attention_is_held_to_its_gradients_its_documents_and_its_window():
    def fault(change):
        form = replace(flash.PALLAS, fast=change(flash.PALLAS.fast))
        shapes = [(8, 130, 1, 2, 8), (8, 130, 1, 8), (8, 130, 1, 8)]
        arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
        return fault_of(form, *arrays, jax.ShapeDtypeStruct((8, 130), "int32"), window=100)

    assert fault(lambda f: f) is None
    assert fault(lambda f: lambda q, k, *rest, **o: f(q, jax.lax.stop_gradient(k), *rest, **o))
    assert fault(lambda f: lambda q, k, v, reach, **o: f(q, k, v, None, **o))
    assert fault(lambda f: lambda *arrays, window, **o: f(*arrays, window=None, **o))


def test_a_scale_that_is_rounded_to_bfloat16_is_found():
    def rounding(a, b, *inverses, interpret, **options):
        return gemm.SCALED.reference(a, b, *map(rounded, inverses), **options)

    def exact(*arrays, interpret, **options):
        return gemm.SCALED.reference(*arrays, **options)

    def rounded(x):
        return jax.lax.reduce_precision(x, 8, 7)

    operand = jax.ShapeDtypeStruct((16, 16), "float8_e4m3fn")
    call = {"dtype": jnp.dtype("bfloat16"), "precision": None}
    assert fault_of(replace(gemm.SCALED, fast=exact), operand, operand, **call) is None
    assert "0.7%" in fault_of(replace(gemm.SCALED, fast=rounding), operand, operand, **call)


@pytest.mark.slow
def test_a_run_with_a_broken_kernel_says_so_and_follows_plain_jax(cli, corpus, monkeypatch):
    def spoil(found):
        return found._replace(values=jnp.zeros_like(found.values))

    monkeypatch.setattr(norm, "CAST", broken(norm.CAST, spoil))
    command = ["train", *SMALL, "steps=8", "log.every=1", f"data.path={corpus}", "mesh=2x1"]
    outcome = cli(*command, "kernels=pallas", "run_dir=fused")
    assert outcome.code == 0
    assert outcome.err.count("note: norm + cast fails its check on the cpu") == 1
    assert "Pallas, interpreted; attention in plain JAX; fallback for norm + cast\n" in outcome.out
    assert cli(*command, "kernels=xla", "run_dir=plain").code == 0
    fused, plain = ([row[1] for row in curve(run)] for run in ("fused", "plain"))
    np.testing.assert_allclose(fused, plain, rtol=2e-3)
