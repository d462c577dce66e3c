import pytest

from fp8train.runs.folder import job_run_dir
from fp8train.runs.preflight import most_checkpoints
from tests.helpers import small_config


@pytest.mark.parametrize(
    ("settings", "held", "most"),
    [
        ("steps=1000 checkpoint.every=100", [], 5),  # three kept, the best, and a new one
        ("steps=1000 checkpoint.every=100 checkpoint.best=false", [], 4),
        ("steps=150 checkpoint.every=100", [], 2),
        ("steps=200 checkpoint.every=100", [100], 2),
        ("steps=200 checkpoint.every=100", [100, 200], 2),
        ("steps=250 checkpoint.every=100", [100, 200, 250], 3),
        ("steps=1000 checkpoint.every=100 checkpoint.keep=1 checkpoint.keep_every=500", [], 4),
    ],
)
def test_how_many_checkpoints_need_room(settings, held, most):
    config = small_config(*settings.split())
    assert most_checkpoints(config.checkpoint, config.steps, held) == most


def test_a_slurm_job_has_one_folder_for_each_command():
    first, again, other = (job_run_dir({"SLURM_JOB_ID": "7"}, [f"seed={n}"]) for n in (0, 0, 1))
    assert first == again != other and first.startswith("runs/slurm-7-")
    assert job_run_dir({}, ["seed=0"]) is None
