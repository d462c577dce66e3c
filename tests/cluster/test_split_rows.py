"""Rows whose parts lie on the devices of several processes."""

import numpy as np
import pytest

from tests.cluster.test_faults import finish
from tests.helpers import SMALL, curve


@pytest.mark.slow
def test_two_processes_share_each_row(cli, start, corpus, tmp_path):
    command = ["train", *SMALL, "model.layers=1", "precision=fp32", f"data.path={corpus}"]
    command += ["data.pack=true", "steps=3", "log.every=1", "accumulate=2"]
    both = start([*command, f"run_dir={tmp_path / 'two'}", "mesh={context:4}"], 2)
    assert cli(*command, "run_dir=one", "mesh=1x1").code == 0
    finish(both)
    one, two = (np.array(curve(tmp_path / name), float) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, rtol=1e-4)
