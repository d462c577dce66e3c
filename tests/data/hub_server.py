"""A stand-in for the Hub on loopback, with as much of its API as `datasets` uses to stream."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class Hub(http.server.ThreadingHTTPServer):
    """Serves `files` as the data sets org/open and org/gated."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}"
        self.served = []  # each file's name, and the start of the range
        self.wait = 0  # the seconds that a fault asks for
        self.faults = {}  # by a pattern of METHOD PATH RANGE: what its next requests meet


@contextlib.contextmanager
def serving(files):
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        url, hub = urlsplit(self.path), self.server
        path, self.fault = unquote(url.path), None
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        for pattern, faults in hub.faults.items():
            if faults and re.search(pattern, f"{self.command} {path} {self.headers['Range']}"):
                self.fault = faults.pop(0)
        if isinstance(self.fault, int):
            return self.send(self.fault, b"", {"Retry-After": hub.wait})
        found = re.fullmatch(r"(/api)?/datasets/org/(open|gated)(?:/([a-z-]+)/[^/]+/?(.*))?", path)
        if not found:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        _, name, action, inner = found.groups()
        if action == "resolve":
            if name == "gated" and self.headers["Authorization"] != "Bearer right":
                return self.send(401, b"", {"X-Error-Code": "GatedRepo"})
            return self.file(inner)
        entries = self.entries()
        if action == "paths-info":
            return self.json([entries[x] for x in form.get("paths", ()) if x in entries])
        if action == "tree":
            if inner and inner not in entries:
                return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
            below = re.escape(f"{inner}/" * bool(inner))
            below += ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            return self.json([x for key, x in entries.items() if re.fullmatch(below, key)])
        siblings = [{"rfilename": key} for key in hub.files]
        return self.json({"id": f"org/{name}", "sha": COMMIT, "siblings": siblings})

    do_GET = do_HEAD = do_POST = answer

    def entries(self):
        entries = {}
        for name, content in self.server.files.items():
            oid = hashlib.sha1(content).hexdigest()
            entries[name] = {"type": "file", "path": name, "size": len(content), "oid": oid}
            if folder := name.rpartition("/")[0]:
                entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": oid}
        return entries

    def file(self, name):
        if (content := self.server.files.get(name)) is None:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        etag, asked = {"ETag": hashlib.sha1(content).hexdigest()}, self.headers["Range"]
        start, last = map(int, asked[6:].split("-")) if asked else (0, len(content))
        if self.command == "GET" and not self.fault:
            self.server.served.append((name, start))
        return self.send(206 if asked else 200, content[start : last + 1], etag)

    def json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "drop" else body)

    def log_message(self, *details):
        pass
