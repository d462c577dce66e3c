"""What each kind of device is given, and that unrolling changes no result."""

import numpy as np
import pytest

from fp8train.parallel.abstract import AbstractDevice
from fp8train.training.objectives import objective_of
from tests.helpers import small_config, small_program, train_steps

CUDNN, PALLAS = "attention in cuDNN", "attention in Pallas"
MASKED, TRITON = "attention in cuDNN, masked in blocks", "attention in Triton"


@pytest.mark.parametrize(
    ("capability", "settings", "kernels", "form", "unroll", "notice"),
    [
        ("9.0", "", "Pallas", CUDNN, True, None),
        ("9.0", "model.layers=80", "Pallas", CUDNN, False, None),
        ("9.0", "model.layers=80 unroll=true", "Pallas", CUDNN, True, None),
        ("9.0", "model.remat=full", "Pallas", CUDNN, False, None),
        ("9.0", "data.pack=true", "Pallas", PALLAS, True, None),
        ("9.0", "model.head_dim=20", "Pallas", PALLAS, True, None),
        ("9.0", "data.pack=true model.head_dim=256", "Pallas", MASKED, True, "heads of size 256"),
        ("9.0", "precision=fp32", "Pallas", None, True, None),
        ("9.0", "precision=scalify", "XLA", None, False, None),
        ("9.0", "kernels=xla", "XLA", CUDNN, False, None),
        ("8.9", "", "XLA", CUDNN, False, "in their place. kernels=xla hides this note"),
        ("8.9", "data.pack=true", "XLA", TRITON, False, "tuned for compute capabilities 9.0 and"),
        ("8.0", "data.pack=true kernels=xla", "XLA", MASKED, False, None),
        ("10.0", "", "Pallas", CUDNN, True, None),
        ("10.0", "data.pack=true", "Pallas", TRITON, True, None),
        ("10.0", "data.pack=true model.head_dim=512", "Pallas", None, True, "a slower form"),
    ],
)
def test_a_card_of_any_name_gets_what_it_can_run(
    capability, settings, kernels, form, unroll, notice
):
    config, device = small_config(*settings.split()), AbstractDevice("a new card", capability)
    backend = objective_of(config).backend(device, 8)
    assert str(backend.kernels) == kernels
    assert (backend.form and backend.form.name, backend.unroll) == (form, unroll)
    said = backend.notice
    assert notice in said if notice else said is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "mesh=2x2 accumulate=2",
        "model.remat=dots model.sliding_window=5 model.full_attention_layers=[0]",
    ],
)
def test_unrolled_and_scanned_layers_give_the_same_losses(settings):
    common = ["precision=fp32", "model.layers=3", *settings.split()]
    programs = [small_program(*common, f"unroll={unroll}") for unroll in ("true", "false")]
    unrolled, scanned = (program.lower_step().as_text().count(".while") for program in programs)
    assert unrolled < scanned
    unrolled, scanned = (train_steps(program, 20)[1] for program in programs)
    assert unrolled[-1] < unrolled[0] - 1
    np.testing.assert_allclose(unrolled, scanned, atol=1e-5, rtol=0)
