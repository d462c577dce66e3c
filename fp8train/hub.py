"""Finds the files of a Hugging Face model, in a folder or on the Hub."""

import contextlib
import errno
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from fp8train.errors import Failure, UsageError, first_line

MAX_JSON_BYTES = 2**27
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class Unavailable(Failure):
    """The Hub has answered only with errors, or not at all. A later try may work."""


class Offline(UsageError):
    """A file is not in the cache, and the user has turned the network off."""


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
        self._snapshot: Path | None = None  # of the first file's commit, so that all come from one
        if path.is_file():
            raise UsageError(f"{name} is a file. Give the model's folder, which has config.json.")
        if not (self.folder or _HUB_NAME.fullmatch(self._repository)):
            raise UsageError(
                f"there is no folder {name}. Give a folder, or a Hub name: OWNER/NAME."
            )

    @property
    def lasting_name(self) -> str:
        """A name that always gives these files: an absolute path, or NAME@COMMIT once fetched."""
        if self.folder:
            return str(self.folder.absolute())
        return f"{self._repository}@{self._revision}" if self._snapshot else self.name

    @functools.cached_property
    def base(self) -> "ModelFiles | None":
        """The model under a PEFT adapter. None if these files are a model of their own."""
        whole = any(map(self.has, (SINGLE, INDEX))) if self.folder else self.find("config.json")
        if whole or not (config := self.json(ADAPTER_CONFIG, optional=True)):
            return None
        name, revision = (config.get(key) for key in ("base_model_name_or_path", "revision"))
        try:
            if not (name and isinstance(name, str)):
                raise UsageError("it names none.")
            return ModelFiles(
                f"{name}@{revision}" if revision and not local_path(name).is_dir() else name
            )
        except UsageError as error:
            raise UsageError(
                f"the base of the adapter {self.name} did not open: {error} It is "
                f"base_model_name_or_path, in {ADAPTER_CONFIG}."
            ) from error

    def find(self, filename: str) -> Path | None:
        """Return the file's path, fetching it if need be; or None if the model lacks it."""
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
        self._snapshot = Path(found).parents[filename.count("/")]
        self._revision = self._snapshot.name
        return Path(found)

    def find_optional(self, filename: str) -> Path | None:
        """Like `find`, but under HF_HUB_OFFLINE a file that is not cached counts as absent."""
        try:
            return self.find(filename)
        except Offline:
            return None

    def json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        """Read one of the model's JSON files; {} if it lacks it. See also `find_optional`."""
        path = self.find_optional(filename) if optional else self.find(filename)
        return read_json(path) if path else {}

    def has(self, filename: str) -> bool:
        """Say whether the model has this file, without fetching it."""
        if self.folder:
            return (self.folder / filename).is_file()
        return self._download(filename, dry_run=True) is not None

    def _download(self, filename: str, **how: Any) -> Any:
        """Fetch a file and return its path; None if the Hub has none. The client retries."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return huggingface_hub.hf_hub_download(
                self._repository, filename, revision=self._revision, **how
            )
        except errors.RemoteEntryNotFoundError:
            return self._remember_absence(filename)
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
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            cause = cause or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404 and not isinstance(cause, errors.RepositoryNotFoundError):
                return self._remember_absence(filename)  # A mirror does not say what it lacks.
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise UsageError(
                    f"{self.name} is no folder here, and the Hub has no such model that you may "
                    "read. Check the name; for a private model, log in with `hf auth login`."
                ) from error
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                raise Offline(
                    f"{self.name} is no folder here, its {filename} is not in the cache, and "
                    "HF_HUB_OFFLINE is set. Check the name, or give a folder."
                ) from error
            what = (
                f"answered with HTTP {status}"
                if status
                else f"was not reached ({first_line(cause)})"
            )
            # With no answer at all, a name that nothing vouches for may be a misspelt folder.
            raise (Unavailable if status or self._snapshot else UsageError)(
                f"{self.name} is no folder here, its {filename} is not in the cache, and the Hub "
                f"{what}. Try again, or give a folder. HF_HUB_OFFLINE=1 uses only cached files."
            ) from error

    def _remember_absence(self, filename: str) -> None:
        """Mark a file as absent in the client's cache, which it fails to do for some mirrors."""
        if self._snapshot:
            with contextlib.suppress(OSError):
                mark = self._snapshot.parents[1] / ".no_exist" / self._snapshot.name / filename
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def local_path(name: str) -> Path:
    """Return `name` as a path, with ~ expanded. Refuse one that the system cannot look up."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on "~typo")
    try:
        path.exists()
    except OSError as error:
        raise UsageError(f"cannot read {name[:200]}: {error.strerror}. Check the path.") from error
    return path


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object, in any of the UTF encodings."""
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
