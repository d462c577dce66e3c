import signal

import pytest

from benchmarks import processes


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """`processes.start`. None of them outlives the module."""
    started, logs = [], tmp_path_factory.mktemp("logs")

    def launch(arguments, count=1, **options):
        group = processes.start(arguments, logs, count, **options)
        started.extend(group)
        return group

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield launch
    for process in started:
        process.signal(signal.SIGKILL)
