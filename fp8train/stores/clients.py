"""Makes fsspec's client for each kind of store, such that none asks a metadata address unbidden.

Left alone, a client that finds no key asks the address at which a cloud hands out the machine's
own. The user allows that by setting the client's own switch to "false".
"""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8train.errors import require_extra

AWS_SWITCH, GOOGLE_SWITCH = "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"
_EXTRAS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs")}
_VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST", GOOGLE_SWITCH)
_UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}  # Others write there too.
# Many servers other than Amazon's mishandle the checksums that botocore would add to ours.
_MD5_ALONE = dict.fromkeys(
    ("request_checksum_calculation", "response_checksum_validation"), "when_required"
)


def client_for(url: str) -> Any:
    """Return the file system that reads `url`, under the variables as they are now."""
    if (scheme := url.partition("://")[0]) == "file":
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem(auto_mkdir=True)
    extra, module = _EXTRAS[scheme]
    require_extra(url, extra, module)
    return _client(extra, frozenset(x for x in os.environ.items() if x[0].startswith(_VARIABLES)))


@functools.lru_cache(4)
def _client(extra: str, variables: frozenset[tuple[str, str]]) -> Any:
    # They log each failed try, with the server's own words.
    for logger in map(logging.getLogger, ("aiobotocore", "botocore", "gcsfs", "google.auth")):
        logger.setLevel(logger.level or logging.CRITICAL)
    return _s3() if extra == "s3" else _gcs()


def _s3() -> Any:
    import s3fs
    from aiobotocore.session import AioSession

    with _metadata_off(AWS_SWITCH) as off:
        session = AioSession()  # Ours, or s3fs could make another once the switch is gone.
        system = s3fs.S3FileSystem(
            session=session,
            max_concurrency=1,
            config_kwargs={"retries": {"mode": "standard"}, **_MD5_ALONE},
            **_UNCACHED,
        )
        if off:  # The switch does not cover the address that a container's host gives.
            session.get_component("credential_provider").remove("container-role")
        system.connect()
    return system


def _gcs() -> Any:
    from gcsfs.core import GCSFileSystem  # The plain one, which speaks only HTTP.

    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    has_key = named or (gcloud / "application_default_credentials.json").is_file()
    with _metadata_off(GOOGLE_SWITCH) as off:
        # google-auth reads the switch only as it is imported, which may have been long ago. It
        # asks no address once it has found a file.
        token = "anon" if off and not has_key else "google_default"
        return GCSFileSystem(token=token, access="read_write", consistency="md5", **_UNCACHED)


@contextlib.contextmanager
def _metadata_off(switch: str) -> Iterator[bool]:
    """Turn `switch` on within the block, unless the user has turned it off. Yields its state."""
    before = os.environ.get(switch)
    if before and before.lower() == "false":
        yield False
        return
    os.environ[switch] = "true"
    try:
        yield True
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before
