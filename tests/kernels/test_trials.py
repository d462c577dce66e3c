"""A kernel that is made wrong, slow, or to hang or crash, falls back."""

import ctypes
import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.kernels import attention_forms as flash
from fp8train.kernels import block_gemm, cast, gemm, norm
from fp8train.kernels.choice import Call, Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.trials import child, choosing
from fp8train.kernels.trials.trial import Attempt, Trial, Verdict
from fp8train.numerics.formats import E4M3
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.runs.settings import load_config
from tests.helpers import SMALL, curve

S = jax.ShapeDtypeStruct
X, GAIN = S((4096, 128), "bfloat16"), S((128,), "float32")
IN_A_CHILD = child.verdicts  # Other tests check their kernels in their own process.


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setattr(child, "verdicts", IN_A_CHILD)


def fault_of(kernel, *shapes, interpret=True, **options):
    trial = Trial(Call(kernel, shapes, tuple(options.items())), interpret)
    return Attempt(trial, jax.devices()[0]).verdict().fault


def broken(kernel, spoil):
    return replace(kernel, fast=lambda *arrays, **options: spoil(kernel.fast(*arrays, **options)))


def doubling(name, fast=lambda: None, plain=lambda: None):
    """A right kernel, whose two paths each call a function as they run."""

    def calling(action):
        def run(x, **_):
            return jax.pure_callback(
                lambda x: (action(), 2 * np.asarray(x))[1], S(x.shape, x.dtype), x
            )

        return run

    return Kernel(name, calling(fast), calling(plain))


def sleeps(seconds):
    return lambda: time.sleep(seconds)


def choose(*kernels, forms=(), **how):
    def trace(chooser):
        form = [x for x in forms if x.name not in chooser.fallbacks][:1]
        for kernel in (*kernels, *form):
            jax.eval_shape(lambda x, kernel=kernel: chooser.run(kernel, x), S((8, 8), "float32"))

    judge = choosing.Judge(jax.devices()[0], **how)
    return choosing.chosen(Kernels.PALLAS, trace, judge, forms).fallbacks


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda y: y * 1.03, "from its reference"),
        (lambda y: y.at[-1, -1].set(jnp.nan), "from its reference"),
        (lambda y: y.at[-1, -1].add(1.5), "1 of its results are far"),
        (lambda y: y.astype("float32"), "other shapes or types"),
        (lambda y: y.no_such_thing, "no_such_thing"),
        (jnp.nan_to_num, "hides a NaN"),
    ],
)
def test_each_kind_of_fault_is_found(spoil, why):
    assert why in fault_of(broken(norm.FORWARD, spoil), X, GAIN, eps=1e-5)


def test_a_cast_is_held_to_an_amax_that_shows_a_nan():
    def fault(kernel):
        return fault_of(
            kernel, S((3, 128), "bfloat16"), S((), "float32"), fmt=E4M3, both_ways=False
        )

    def blind(x, scale, **options):
        return cast.CAST.fast(x, scale, **options)._replace(amax=jnp.nanmax(abs(x)).astype("f4"))

    assert fault(cast.CAST) is None
    assert fault(replace(cast.CAST, fast=blind)) == "it hides a NaN"


def test_a_block_may_have_the_next_scale_if_its_values_agree():
    def tipped(by):
        def fast(x, interpret, **options):
            found = cast.CAST.in_blocks.reference(x, **options)
            ((values, inverse),) = found.copies
            values = values.at[0].set((values[0].astype("f4") / by).astype(values.dtype))
            own = found.copies[0]._make([values, inverse.at[0, 0].multiply(2)])
            return found._replace(copies=(own,))

        return fault_of(replace(cast.CAST.in_blocks, fast=fast), X, ways=("rows",))

    assert tipped(2) is None and tipped(1)


def test_attention_is_held_to_its_gradients_its_documents_and_its_window():
    def fault(change):
        form = replace(flash.PALLAS, fast=change(flash.PALLAS.fast))
        arrays = [S(x, "bfloat16") for x in [(8, 130, 1, 2, 8), (8, 130, 1, 8), (8, 130, 1, 8)]]
        return fault_of(form, *arrays, None, S((8, 130), "int32"), window=100)

    assert fault(lambda f: f) is None
    assert fault(lambda f: lambda q, k, *rest, **o: f(q, jax.lax.stop_gradient(k), *rest, **o))
    assert fault(lambda f: lambda q, k, v, sinks, reach, **o: f(q, k, v, sinks, None, **o))
    assert fault(lambda f: lambda *arrays, window, **o: f(*arrays, window=None, **o))


def test_a_scale_that_is_rounded_to_bfloat16_is_found():
    def rounding(a, b, *inverses, interpret, **options):
        return gemm.SCALED.reference(a, b, *map(rounded, inverses), **options)

    def exact(*arrays, interpret, **options):
        return gemm.SCALED.reference(*arrays, **options)

    def rounded(x):
        return jax.lax.reduce_precision(x, 8, 7)

    operand = S((16, 16), "float8_e4m3fn")
    call = {"dtype": jnp.dtype("bfloat16"), "precision": None}
    assert fault_of(replace(gemm.SCALED, fast=exact), operand, operand, **call) is None
    assert "0.7%" in fault_of(replace(gemm.SCALED, fast=rounding), operand, operand, **call)


def test_a_card_is_tried_at_the_shapes_that_each_device_has_in_the_run():
    calls = []
    kernels = replace(Kernels.PALLAS, note=calls.append)
    q, k = S((8, 8192, 8, 4, 128), "bfloat16"), S((8, 8192, 8, 128), "bfloat16")
    a, b = S((65536, 2048), E4M3.dtype), S((16, 1536, 2048), E4M3.dtype)
    gemm_of = (a, S((16, 65536), "f4"), b, S((16, 12, 16), "f4"), S((16,), "int32"))
    with Layout(local_mesh((4, 2)), load_config().rules).active():
        jax.eval_shape(lambda *x: kernels.run(flash.PALLAS, *x, None, None, window=None), q, k, k)
    jax.eval_shape(lambda *x: kernels.run(block_gemm.PROJECT, *x, dtype="bfloat16"), *gemm_of)
    trials = [Trial(call, interpret=False) for call in calls]
    attention, grouped = (trial.inputs(trial.rows[0])[0] for trial in trials)
    assert attention[0].shape == (2, 8192, 4, 4, 128)
    assert [x.shape for x in grouped] == [x.shape for x in gemm_of]
    sizes = np.diff(grouped[-1], prepend=0)
    assert sizes.min() == 0 and len(set(sizes)) > 8 and sizes.sum() == 511


def test_a_trial_that_does_not_fit_is_made_smaller_and_is_no_fault():
    def fast(x, interpret):
        if len(x) > 4096:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return x * factor

    for factor in (2, 3):
        fault = fault_of(Kernel("", fast, lambda x: x + x), S((8192, 2), "f4"), interpret=False)
        assert fault == (None if factor == 2 else "it is 50.0% from its reference")


@pytest.mark.slow
def test_kernels_that_hang_crash_or_dawdle_fall_back_with_a_notice(children, notices, monkeypatch):
    def poison():
        os.environ["POISONED"] = "1"
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    def unless_poisoned():
        assert "POISONED" not in os.environ

    kernels = [
        doubling("dawdling", sleeps(0.11)),
        Kernel("crashing", lambda x, interpret: ctypes.string_at(0), lambda x: x),  # as it compiles
        doubling("hanging", sleeps(600)),
        doubling("faulting", poison),
        doubling("sound", unless_poisoned, plain=sleeps(0.11)),
    ]
    faulty = {"crashing", "hanging", "faulting"}
    assert choose(*kernels, timed=True, seconds=3) == {"dawdling", *faulty}
    (notice,) = notices
    assert "hanging fails its check on the cpu (it hung for 3 seconds)" in notice
    assert "crashing fails its check on the cpu (it ended its process with SIGSEGV)" in notice
    assert "times as long as plain JAX on the cpu" in notice
    # The verdicts are remembered, but only for these versions.
    monkeypatch.setattr(child, "_started", None)
    assert choose(*kernels, timed=True) == {"dawdling", *faulty}
    assert choose(*kernels) == faulty
    monkeypatch.setattr(choosing, "versions", lambda: ("jax==9",))
    with pytest.raises(TypeError, match="not callable"):
        choose(*kernels)


def test_where_no_child_can_use_the_card_the_run_checks_by_itself(children, notices, monkeypatch):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    assert choose(doubling("right"), broken(doubling("wrong"), jnp.negative)) == {"wrong"}
    assert "a second process cannot use the cpu" in notices[0]


def test_the_fastest_form_that_is_right_is_taken(notices):
    plain = sleeps(0.2)
    first, second = doubling("first", sleeps(0.12), plain), doubling("second", sleeps(0.1), plain)
    wrong, best = broken(doubling("wrong"), jnp.negative), doubling("best", plain=plain)
    assert choose(forms=(first, wrong, second, best), timed=True) == {"first", "wrong", "second"}
    assert len(notices) == 1
    assert not choose(forms=(best, wrong, first), timed=True) and not choose(forms=(first, best))
    assert len(notices) == 1


@pytest.mark.slow
def test_a_run_with_a_broken_kernel_says_so_and_follows_plain_jax(
    cli, corpus, children, monkeypatch
):
    def spoil(found):
        return found._replace(values=jnp.zeros_like(found.values))

    monkeypatch.setattr(norm, "CAST", broken(norm.CAST, spoil))
    command = ["train", *SMALL, "model.layers=1", "steps=8", "log.every=1", "mesh=2x1"]
    command += [f"data.path={corpus}"]
    outcome = cli(*command, "kernels=pallas", "run_dir=fused")
    assert outcome.code == 0
    assert outcome.err.count("note: norm + cast fails its check on the cpu") == 1
    assert "Pallas, interpreted; attention in plain JAX; fallback for norm + cast\n" in outcome.out
    assert cli(*command, "kernels=xla", "run_dir=plain").code == 0
    fused, plain = ([row[1] for row in curve(run)] for run in ("fused", "plain"))
    np.testing.assert_allclose(fused, plain, rtol=2e-3)


@pytest.mark.slow
def test_a_resume_repeats_the_choice_where_the_card_would_now_choose_another(
    cli, corpus, monkeypatch
):
    def run(slow, *more):
        def verdict(attempt):
            seconds = 2.0 if attempt.trial.call.kernel.name == slow else 0.5
            return Verdict(None, False, seconds, 1.0)

        monkeypatch.setattr(Attempt, "verdict", verdict)
        shutil.rmtree(choosing.Judge(jax.devices()[0]).folder, ignore_errors=True)
        settings = ["model.layers=1", "precision=bf16", f"data.path={corpus}", "mesh=1x1"]
        outcome = cli("train", *SMALL, *settings, *more)
        assert outcome.code == 0, outcome.err
        return outcome.out.partition("fallback for ")[2].partition("\n")[0]

    monkeypatch.setattr(Kernels, "choose", lambda *_: Kernels.INTERPRETED)
    assert run("norm", "run_dir=a", "steps=1") == "norm"
    assert json.loads(Path("a/inputs.json").read_text())["kernels"]["fallbacks"] == ["norm"]
    assert run("norm's gradient", "run_dir=a", "steps=2") == "norm"
    assert run("norm's gradient", "run_dir=b", "steps=1") == "norm's gradient"
