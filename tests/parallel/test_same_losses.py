"""The mesh, the rules and accumulation change where sums happen, and nothing else."""

import numpy as np
import pytest

from tests.helpers import small_program, train_steps

FP32 = ["precision=fp32", "batch_size=16"]


@pytest.fixture(scope="module")
def one_device():
    losses = train_steps(small_program(*FP32), 20)[1]
    assert losses[-1] < losses[0] - 1
    return losses


@pytest.mark.slow
# Each set of rules once; benchmarks/mesh_agreement.py runs every combination.
@pytest.mark.parametrize(
    ("mesh", "rules", "accumulate"),
    [
        ("2x4", "fsdp_tp", 4),
        ("4x2", "embed_tp", 2),
        ("2x4", "fsdp", 2),
        ("4x2", "dp", 1),
        ("{replica:2,data:2,model:2}", "fsdp_tp", 1),
    ],
)
def test_twenty_steps_agree_with_one_device(one_device, mesh, rules, accumulate):
    program = small_program(*FP32, f"mesh={mesh}", f"rules={rules}", f"accumulate={accumulate}")
    np.testing.assert_allclose(train_steps(program, 20)[1], one_device, atol=1e-4)
    assert program.step_traces == 1
