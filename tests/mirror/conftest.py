import itertools
import socket

import pytest

from benchmarks.s3_server import BUCKET, serving
from fp8train.runs.mirror import background

_numbers = itertools.count()


@pytest.fixture(scope="session")
def server(needs, tmp_path_factory):
    needs("rclone", module="s3fs")
    with serving(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(autouse=True)
def _nowhere(monkeypatch):
    """Leads the clients to a port that refuses, so that a failing test reaches no cloud."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def relay(server, monkeypatch, _nowhere):
    """Leads the clients to the server. A test may make the way there fail."""
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    yield server.relay
    server.relay.mend()


@pytest.fixture
def s3(relay):
    """A URL on the server at which nothing lies."""
    return f"s3://{BUCKET}/run-{next(_numbers)}"


@pytest.fixture
def url(tmp_path):
    """A URL that needs no server."""
    return f"file://{tmp_path}/mirror"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(background, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(background, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(background, "_PARTING_SECONDS", 60)  # A loaded machine may need long.
