import pytest

from fp8train.errors import UsageError
from fp8train.parallel.cluster.place import Place, find_place

OURS = {
    "FP8TRAIN_COORDINATOR": "node1:29500",
    "FP8TRAIN_NUM_PROCESSES": "4",
    "FP8TRAIN_PROCESS_ID": "3",
}
BATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
TASK = BATCH | {
    "SLURM_STEP_NODELIST": "gpu[08-09]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
}


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({}, None),
        (OURS, Place("node1", 29500, 4, 3)),
        (OURS | {"FP8TRAIN_COORDINATOR": "[::1]:5"}, Place("::1", 5, 4, 3)),
        (OURS | {"FP8TRAIN_COORDINATOR": "localhost:5\r"}, Place("127.0.0.1", 5, 4, 3)),
        (OURS | {"FP8TRAIN_NUM_PROCESSES": "1", "FP8TRAIN_PROCESS_ID": "0"}, None),
        (dict.fromkeys(OURS, ""), None),
        (BATCH, None),
        (TASK, Place("gpu08", 27777, 2, 1)),
        (
            TASK | {"SLURM_STEP_ID": "2", "SLURM_STEP_NODELIST": "a"},
            Place("127.0.0.1", 27779, 2, 1),
        ),
        (TASK | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        (TASK | {"FP8TRAIN_COORDINATOR": "gpu08-ib:9"}, Place("gpu08-ib", 9, 2, 1)),
        (TASK | {"FP8TRAIN_NUM_PROCESSES": "1"}, None),
        (TASK | OURS, Place("node1", 29500, 4, 3)),
    ],
)
def test_a_process_finds_its_place(environment, place):
    assert find_place(environment) == place


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"FP8TRAIN_PROCESS_ID": ""}, "but not FP8TRAIN_PROCESS_ID"),
        ({"FP8TRAIN_PROCESS_ID": "4"}, "from 0 to 3"),
        ({"FP8TRAIN_NUM_PROCESSES": "two"}, "FP8TRAIN_NUM_PROCESSES=two"),
        ({"FP8TRAIN_NUM_PROCESSES": "0"}, "from 1 to"),
        ({"FP8TRAIN_COORDINATOR": "node1"}, "is not HOST:PORT"),
        ({"FP8TRAIN_COORDINATOR": "node1:70000"}, "is not HOST:PORT"),
        ({"FP8TRAIN_COORDINATOR": "tcp://node1:5"}, "is not HOST:PORT"),
    ],
)
def test_a_wrong_variable_is_named(change, shown):
    with pytest.raises(UsageError, match=shown):
        find_place(OURS | change)


def test_only_a_loopback_coordinator_is_bound_to_its_own_address():
    hosts = ("127.0.0.1", "::1", "node1", "10.0.0.1")
    assert [Place(host, 1, 2, 0).on_loopback for host in hosts] == [True, True, False, False]
