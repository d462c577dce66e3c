"""The files of a Hugging Face model, in a folder or on the Hub."""

import contextlib
import errno
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from fp8train.errors import UsageError, first_line

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 2**27
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_PATIENCE_SECONDS = 10
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class Unreachable(UsageError):
    """The Hub did not answer."""


class ModelFiles:
    """A model's files, in a folder or on the Hub as OWNER/NAME or OWNER/NAME@REVISION.

    It fetches only the files asked for. One fetched earlier serves without the network.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        path = local_path(name)
        self.folder = path if path.is_dir() else None
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._pinned = False  # to the first file's commit, so that all come from one
        self._unreachable: Unreachable | None = None
        if path.is_file():
            raise UsageError(f"{name} is a file. Give the model's folder, which has config.json.")
        if not (self.folder or _HUB_NAME.fullmatch(self._repository)):
            raise UsageError(
                f"there is no folder {name}. Give a folder, or a Hub name: OWNER/NAME."
            )

    @property
    def lasting_name(self) -> str:
        """A name for these very files: an absolute path, or the commit that has been fetched."""
        if self.folder:
            return str(self.folder.absolute())
        return f"{self._repository}@{self._revision}" if self._pinned else self.name

    def find(self, filename: str) -> Path | None:
        """The file's path, or None if the model has no such file."""
        if self.folder:
            return path if (path := self.folder / filename).is_file() else None
        import huggingface_hub

        found = None
        with contextlib.suppress(ValueError):  # of a name that the Hub does not allow
            found = huggingface_hub.try_to_load_from_cache(
                self._repository, filename, revision=self._revision
            )
        found = found or self._download(filename)
        if not isinstance(found, str):  # The cache also remembers what does not exist.
            return None
        self._revision, self._pinned = Path(found).parent.name, True
        return Path(found)

    def find_optional(self, filename: str) -> Path | None:
        """As `find`, but with no network the copies fetched earlier are all that there is."""
        try:
            return self.find(filename)
        except Unreachable:
            return None

    def has(self, filename: str) -> bool:
        """Whether the model has this file, which is not fetched."""
        if self.folder:
            return (self.folder / filename).is_file()
        return self._download(filename, look_only=True) is not None

    def _download(self, filename: str, *, look_only: bool = False) -> str | None:
        import huggingface_hub
        from huggingface_hub import errors

        if self._unreachable:
            raise self._unreachable
        try:
            # One plain request first: the download retries for half a minute before it gives up.
            url = huggingface_hub.hf_hub_url(self._repository, filename, revision=self._revision)
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
                if look_only:
                    return url
            return huggingface_hub.hf_hub_download(
                self._repository, filename, revision=self._revision
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise UsageError(
                f"{self._repository} has no revision {self._revision}. Give a branch, a tag or a "
                "commit that its Hub page lists."
            ) from error
        except errors.GatedRepoError as error:
            raise UsageError(
                f"{self.name} is a gated model. Accept its licence on its Hub page, then log in "
                "with `hf auth login`, or set HF_TOKEN."
            ) from error
        except Exception as error:  # The client's errors for a dead network share no base class.
            if getattr(error, "errno", None) in _DISK_FAULTS:
                raise
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
                return None  # A mirror does not say what it is that it lacks.
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise UsageError(
                    f"{self.name} is no folder here, and the Hub has no such model that you may "
                    "read. Check the name; for a private model, log in with `hf auth login`."
                ) from error
            offline = isinstance(error, errors.OfflineModeIsEnabled)
            cause = "HF_HUB_OFFLINE is set" if offline else first_line(error)
            self._unreachable = Unreachable(
                f"{self.name} is no folder here, its {filename} is not in the cache, and the Hub "
                f"was not reached ({cause}). Check the name and the network, or give a folder."
            )
            if self._pinned and not offline:
                log.warning(f"the Hub was not reached, so only cached files of {self.name} count.")
            raise self._unreachable from error


def local_path(name: str) -> Path:
    """`name` as a path. Raises for one that the system cannot even look up."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on "~typo")
    try:
        path.exists()
    except OSError as error:
        raise UsageError(f"cannot read {name[:200]}: {error.strerror}. Check the path.") from error
    return path


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, as any editor may have saved it."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES // 2**20} MiB")
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError, PermissionError) as error:
        raise UsageError(
            f"cannot read {path}: {first_line(error)}. Repair it, or fetch it again."
        ) from error
    return values
