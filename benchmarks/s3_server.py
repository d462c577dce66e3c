"""A real S3 server on loopback, rclone's, behind a relay that can fail as a network does."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.processes import free_port

KEY, SECRET = "key-0f7c1e", "secret/5b1d9a"
BUCKET = "bucket"


class Relay:
    """Passes connections on to a port. Its attributes may be changed at any time."""

    def __init__(self, port: int) -> None:
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self) -> None:
        self.delay = 0.0  # seconds, for each piece of a request
        # These see each piece of a request, or of an answer. With None, the connection drops.
        self.up: Callable[[bytes], bytes | None] = lambda piece: piece
        self.down: Callable[[bytes], bytes | None] = lambda piece: piece

    def cut(self) -> None:
        """Drop every connection at its next request."""
        self.up = lambda piece: None

    def close(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        address = ("127.0.0.1", self._target)
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pass, args=(server, client, False), daemon=True)
            back.start()
            self._pass(client, server, True)
            back.join()

    def _pass(self, source: socket.socket, sink: socket.socket, up: bool) -> None:
        with contextlib.suppress(OSError):
            while piece := source.recv(2**16):
                time.sleep(self.delay * up)
                if (passed := (self.up if up else self.down)(piece)) is None:
                    break
                sink.sendall(passed)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class S3Server:
    """A server that is running. Its `variables` lead a client to it, through its `relay`."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{relay.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[S3Server]:
    """Serve one bucket, which lies in `folder`."""
    (folder / "s3" / BUCKET).mkdir(parents=True)
    port = free_port()
    command = ["rclone", "serve", "s3", str(folder / "s3"), f"--addr=127.0.0.1:{port}"]
    command += [f"--auth-key={KEY},{SECRET}", "--config="]
    with (folder / "rclone.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise RuntimeError((folder / "rclone.log").read_text())
            time.sleep(0.02)
        with contextlib.closing(Relay(port)) as relay:
            yield S3Server(relay)
    finally:
        server.kill()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
