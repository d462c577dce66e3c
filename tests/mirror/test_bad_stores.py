"""Wrong URLs, buckets and keys; and that no client asks a metadata address by default."""

import http.server
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from benchmarks.s3_server import KEY, SECRET


def refused(cli, *arguments):
    outcome = cli(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome.err
    assert not list(Path().iterdir())
    return outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        "train checkpoint.mirror=s3://me:hunter2/x@bucket/run",
        "train checkpoint.mirror=s3://hunter2@bucket/run seed=1,2 -m",
        "train init_from=gs://bucket/run?token=hunter2",
        "train init_from=https://me:hunter2@127.0.0.1/a.jsonl?signature=hunter2",
        "train data.path=s3://me:x/hunter2@bucket/data",
        "prepare data.path=s3://me:x/hunter2@bucket/data",
        "export https://me:x/hunter2@host/run --out model",
        "report s3://me:x/hunter2@bucket/run",
    ],
)
def test_a_url_with_a_key_is_refused_and_not_repeated(cli, arguments):
    said = refused(cli, *arguments.split())
    assert "a key must not reach the logs" in said and "hunter2" not in said


@pytest.mark.parametrize(
    "override",
    [
        "checkpoint.mirror=/mnt/run",
        "checkpoint.mirror=s3://",
        "checkpoint.mirror=file://run",
        "init_from=s3://bucket/../../run",
        "branch_from=ftp://host/run",
    ],
)
def test_what_names_no_place_is_refused(cli, override):
    assert f"{override} names no place" in refused(cli, "train", override)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_extra_is_named(cli, monkeypatch, scheme, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: x != f"{extra}fs" and find(x))
    assert f"'fp8train[{extra}]'" in refused(cli, "train", f"checkpoint.mirror={scheme}://b/run")


def test_a_wrong_bucket_or_a_place_with_no_run(cli, s3):
    assert "there is no bucket typo" in refused(cli, "train", "checkpoint.mirror=s3://typo/run")
    assert f"{s3} holds no run" in refused(cli, "generate", s3, "--prompt", "a")
    assert f"{s3} holds no run" in refused(cli, "report", s3)
    assert f"{s3} holds no files" in refused(cli, "prepare", f"data.path={s3}")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "hunter2", "InvalidAccessKeyId"),
        ("AWS_SESSION_TOKEN", "hunter2\nx", "cannot list"),  # The client's own error quotes it.
    ],
)
def test_wrong_keys_are_refused_and_not_repeated(cli, s3, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    said = refused(cli, "train", f"checkpoint.mirror={s3}")
    assert cause in said and not any(key in said for key in ("hunter2", KEY, SECRET))


def test_a_store_that_takes_no_writes_is_refused(cli, s3, relay):
    relay.up = lambda piece: piece.replace(b"/leases/", b"/leased/")  # The signature then fails.
    assert f"cannot write to {s3}" in refused(cli, "train", f"checkpoint.mirror={s3}")


def test_compare_takes_no_mirror(cli, url):
    assert "Drop checkpoint.mirror" in refused(cli, "compare", f"checkpoint.mirror={url}")


ASK = """
import contextlib, os, sys, urllib.request
import google.auth.compute_engine  # It reads its switch now, before ours is set.
from fp8train.errors import Failure
from fp8train.stores.store import Store

before = dict(os.environ)
for switch in (None, "false"):
    for url in ("s3://bucket/run", "gs://bucket/run"):
        with contextlib.suppress(Failure):
            Store(url).list()
    assert switch or dict(os.environ) == before
    with contextlib.suppress(OSError):
        urllib.request.urlopen(sys.argv[1] + "/done")
    os.environ.update(AWS_EC2_METADATA_DISABLED="false", NO_GCE_CHECK="false")
    os.environ.pop("AWS_CONTAINER_CREDENTIALS_FULL_URI", None)
"""


@pytest.mark.slow
def test_a_metadata_address_is_asked_only_with_the_users_leave(needs, tmp_path):
    """Every address that the clients know is pointed at one stand-in, which has nothing."""
    needs(module="s3fs"), needs(module="gcsfs")
    asked = []

    class Nothing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append("google" if self.headers["Metadata-Flavor"] else self.path)
            self.send_error(404)

        do_PUT = do_GET
        log_message = staticmethod(lambda *arguments: None)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Nothing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        host = f"127.0.0.1:{server.server_port}"
        address = f"http://{host}"
        variables = {
            **{"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)},
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], host),
            **dict.fromkeys(["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"], address),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": address,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{address}/container",
            "AWS_DEFAULTS_MODE": "auto",  # This asks for the machine's region.
            "GCE_METADATA_DETECT_RETRIES": "1",
        }
        try:
            subprocess.run([sys.executable, "-c", ASK, address], env=variables, check=True)
        finally:
            server.shutdown()
    by_default, allowed = asked[: asked.index("/done")], asked[asked.index("/done") :]
    assert by_default and all(path.startswith("/storage/") for path in by_default)
    assert {"google", "/latest/api/token"} <= set(allowed)
