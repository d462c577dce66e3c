"""Checks the URL of a place in an object store, and names that place's copy in the cache."""

import re
from pathlib import Path

from fp8train.errors import UsageError
from fp8train.files import default_cache_dir

_KNOWN = re.compile(r"(s3|gs|gcs|file)://")
_ANY = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_FORMS = "s3://BUCKET/PATH, gs://BUCKET/PATH or file:///FOLDER"


def in_store(text: str | None) -> bool:
    """Return whether `text` is a URL of a kind that we can read."""
    return bool(text and _KNOWN.match(text))


def check_place(setting: str, text: str | None) -> None:
    """Refuse a URL that cannot be read, for a setting that also takes a path."""
    if text and _ANY.match(text):
        check_url(setting, text)


def check_url(setting: str, url: str) -> None:
    """Refuse all but a store's URL. One that may hold a key is not repeated in the message."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = re.sub(r"@([0-9]+|best)$", "", rest).partition("/")
    if re.search("[:@]", bucket) or re.search(r"\?.*=", rest):
        raise UsageError(
            f"the URL of {setting} has a user, a port or a query, and a key must not reach the "
            f"logs. Write it as {_FORMS}, and give the rest in the client's own variables, such "
            "as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    names = path.removesuffix("/").split("/") if path else []
    rooted = (names and not bucket) if scheme == "file" else re.fullmatch(r"\w[\w.-]*", bucket)
    if not (in_store(url) and rooted and url.isprintable()) or {"", ".", ".."} & set(names):
        raise UsageError(f"{setting}={url} names no place in an object store. Write {_FORMS}.")


def is_inner(name: str) -> bool:
    """Return whether a name from a store, joined to a folder, is sure to lie inside it."""
    return not ({"", ".", ".."} & set(name.split("/")) or re.search(r"[\\\0]", name))


def cached_at(url: str, kind: str = "runs") -> Path:
    """Return where the cache keeps its copy of `url`, among the "runs" or the "data"."""
    scheme, _, rest = url.partition("://")
    return (default_cache_dir() / "stores" / kind / scheme / rest.strip("/")).absolute()


def url_of(path: Path) -> str | None:
    """Return the URL of which `path` is the cached copy, or None if it is no run's copy."""
    if not path.is_relative_to(root := cached_at("")) or path == root:
        return None
    scheme, *names = path.relative_to(root).parts
    return f"{scheme}://" + "/" * (scheme == "file") + "/".join(names)


def run_name(path: Path) -> str:
    """Name a run's folder for a record or a message: by its URL, if it is a cached copy."""
    return url_of(path) or str(path)
