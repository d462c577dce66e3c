"""Turns a client's error into one message. It never quotes the error, which may hold a key."""

import os
import re
from collections.abc import Iterator

from fp8train.errors import Failure, UsageError
from fp8train.stores.clients import AWS_SWITCH, GOOGLE_SWITCH

_OF_THE_NETWORK = {
    *("ConnectionError", "ClientConnectionError", "HTTPClientError", "TransportError"),
    *("ClientPayloadError", "IncompleteReadError", "ResponseParserError", "TimeoutError"),
}
_OF_THE_MOMENT = {"BadDigest", "ChecksumError", "IncompleteBody", "RequestTimeout"}
_ACCESS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what they may "
    f"do there. To use this machine's own role, set {AWS_SWITCH}=false.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or gcloud's default login, and what it may do "
    f"there. To use this machine's own account, set {GOOGLE_SWITCH}=false.",
    "file": "Check the folder.",
}
_ACCESS["gcs"] = _ACCESS["gs"]


class StoreFault(Failure):
    """A request to a store has failed. `kind` names the cause in a word."""

    kind = ""


class StoreDown(StoreFault):
    """A store has answered that it is failing, or not at all. A later try may work."""


class StoreSilent(StoreDown, UsageError):
    """A store has not answered at all, so its address may be wrong."""


class StoreRefused(StoreFault, UsageError):
    """A store has no such bucket, or does not take the credentials."""


def explained(error: Exception, url: str, doing: str) -> StoreFault:
    """Describe the error that came of `doing` something, such as "read", at `url`."""
    causes = list(_causes(error))
    status, code = next(filter(None, map(_answer, causes)), (0, ""))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    number = getattr(error, "errno", None)
    kind = code or (os.strerror(number) if number and number > 0 else type(error).__name__)
    if kind == "OSError" and str(error).startswith("Forbidden"):  # as gcsfs gives HTTP 403
        kind = "Forbidden"

    failed, fault = f"cannot {doing} {url}", StoreFault()
    if status >= 500 or status in (408, 429) or kind in _OF_THE_MOMENT:
        fault = StoreDown(f"{failed}: the store is failing ({kind}). Try again later.")
    elif not status and kinds & _OF_THE_NETWORK:
        fault = StoreSilent(
            f"{failed}: the store did not answer ({kind}). Check the network, and any variable "
            "that gives its address, such as AWS_ENDPOINT_URL."
        )
    elif isinstance(error, FileNotFoundError) and not url.startswith("file:"):
        bucket = url.split("/")[2]
        fault = StoreRefused(f"{failed}: there is no bucket {bucket}. Check its name, or make it.")
    else:
        fault = StoreRefused(f"{failed} ({kind}). {_ACCESS[url.partition(':')[0]]}")
    fault.kind = kind
    return fault


def _answer(error: BaseException) -> tuple[int, str] | None:
    """Return the HTTP status and the store's own code, if `error` stands for an answer."""
    if isinstance(response := getattr(error, "response", None), dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = str(response.get("Error", {}).get("Code"))
        return status, code if re.fullmatch(r"[A-Z][a-z][A-Za-z]+", code) else f"HTTP {status}"
    if type(error).__name__ == "HttpError" and type(status := vars(error).get("code")) is int:
        return status, f"HTTP {status}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
