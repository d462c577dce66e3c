"""Lists the files of a Hub data set's split. `datasets` chooses them."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from fp8train.config.data import DataSource
from fp8train.data.readers import remote
from fp8train.data.readers.data_file import DataFile
from fp8train.data.readers.datasets_rows import quiet_datasets
from fp8train.data.readers.locate import KINDS, kind_of
from fp8train.data.readers.splits import Count, files_of_split
from fp8train.errors import Failure, UsageError, first_line, suggest

_NOT_OF_THE_FORMAT = ("name", "version", "data_dir", "data_files", "description", "features")


def hub_files(source: DataSource, count: Count) -> list[DataFile]:
    """The files, or their slices, that hold the rows of `source.split`."""

    def listing(name: str) -> tuple[list[DataFile], int | None]:
        return remote.patiently(functools.partial(_list, source, name), str(source.path))

    return files_of_split(source.split, listing, count)


def _list(source: DataSource, split: str) -> tuple[list[DataFile], int | None]:
    """A split's files, and its count of rows if the data set's card gives it."""
    import huggingface_hub

    builder = _builder(source, split)
    splits = builder.config.data_files
    if split not in splits:
        raise UsageError(
            f'{source.path} has no split "{split}". {suggest(split, map(str, splits))}'
        )
    plain = type(builder.config)()
    options = {
        field.name: value
        for field in dataclasses.fields(plain)
        if field.name not in _NOT_OF_THE_FORMAT
        and (value := getattr(builder.config, field.name)) != getattr(plain, field.name)
    }
    system, files = huggingface_hub.HfFileSystem(), []
    listed: dict[str, Any] = {}
    for url in splits[split]:
        own: str = url.rpartition("::")[2].removeprefix("hf://")  # An archive's member comes first.
        if own not in listed:
            beside: Any = system.ls(own.rpartition("/")[0], detail=True)
            listed |= {x["name"]: x for x in beside}
        info, path = listed.get(own) or system.info(own), own.split("/", 3)[3]
        kind = KINDS.get(source.format, source.format) if source.format else kind_of(Path(path))
        loader = {"builder": builder.name, "path": url, "options": options}
        if not source.format and (options or "::" in url or kind == "text"):
            by_line = builder.name == "text" and not options and not path.endswith(".zip")
            kind = "lines" if by_line else "datasets"
        member = url.rpartition("::")[0]
        version = [source.path, path, member, info["size"], info.get("blob_id") or url]
        files.append(
            DataFile(
                f"{source.path}/{path}",
                kind,
                info["size"],
                version,
                system.url(own),
                loader=loader if kind == "datasets" else None,
            )
        )
    described = not source.files and (builder.info.splits or {}).get(split)
    return files, described.num_examples if described else None


def _builder(source: DataSource, split: str) -> Any:
    try:
        return quiet_datasets().load_dataset_builder(
            source.path,
            source.subset,
            data_files={split: source.files} if source.files else None,
            revision=source.revision,
        )
    except Exception as error:  # The Hub's client and the loaders share no base class.
        remote.refuse_if_gated(error, str(source.path))
        kinds = remote.kinds_of(error)
        unreached = kinds & {"ConnectError", "ConnectTimeout", "OfflineModeIsEnabled"}
        if isinstance(error, Failure) or (remote.asked_wait(error) is not None and not unreached):
            raise
        cause = "the Hub was not reached" if unreached else first_line(error)
        if source.files and type(error).__name__ in ("FileNotFoundError", "DataFilesNotFoundError"):
            cause = f"none of its files matches {source.files}"
        raise UsageError(
            f"{source.path} is no file or folder here, and it did not load as a Hub data set: "
            f"{cause}. Check the path, or the name, subset, revision and network."
        ) from error
