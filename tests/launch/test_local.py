import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_its_processes_meet_and_it_exits_as_they_do(tmp_path):
    command = [sys.executable, ROOT / "launch/local.py", "mesh=4x2", "batch_size=10"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.returncode == 2 and "has joined process 0" in done.stderr
    assert done.stderr.count("batch_size=10 does not split over the 4 devices") == 2
