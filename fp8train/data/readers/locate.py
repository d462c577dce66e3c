"""Finds the files that a path names, and tells their kinds."""

import glob
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fp8train.data.notes import Notes
from fp8train.errors import UsageError
from fp8train.hub import local_path

KINDS = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab", "psv"), "table"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    "arrow": "arrow",
}
"""The kind of file for each suffix and each `data.format`."""

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# After its suffix, a name may have a shard's number, and the ".txt" that Notepad adds unseen.
_NAME = re.compile(
    rf".*\.({'|'.join(KINDS)})"
    r"(?:[-_. ](?:(?:part|shard|chunk)?[0-9]+|a[a-z]|of|part|txt|gz|gzip|bz2|xz|zstd?))*"
)
_LITTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.I)
_PAPERWORK = re.compile(r"(readme|licen[cs]e).*|_SUCCESS", re.I)
_METADATA = re.compile(r"(dataset_(infos?|dict)|state)\.json", re.I)
_NOT_STDLIB = re.compile(r".*-packages|(idle_)?tests?|_sysconfigdata.*|config-.*")


def kind_of(path: Path, format: str | None = None) -> str:
    """Tell a file's kind by `data.format` or else its name: "text", "megatron", or in `KINDS`."""
    if format:
        return KINDS.get(format, format)
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return "megatron"
    return KINDS[named[1]] if (named := _NAME.fullmatch(path.name.lower())) else "text"


def is_hub_name(path: str) -> bool:
    """Whether `path` is OWNER/NAME, and cannot be meant as a local path."""
    suffix = Path(path).suffix.lower()
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII) is not None
        and not Path(path).parent.exists()
        and suffix[1:] not in (*KINDS, "txt", "md", "bin", "idx")
        and suffix not in COMPRESSION_SUFFIXES
    )


def is_litter(name: str) -> bool:
    """Whether a file or a folder of this name is hidden or temporary."""
    return bool(_LITTER.fullmatch(name))


def expanded(path: str | None) -> Path:
    """Return the file, folder or glob of `data.path`. None is Python's standard library."""
    return local_path(path or sysconfig.get_path("stdlib"))


def find_files(path: str | None, notes: Notes | None = None) -> list[Path]:
    """List the files of a file, folder or glob, in a fixed order. `notes` gets those left out."""
    named, notes = expanded(path), notes or Notes()
    if path is None:
        found = sorted(_walk(named, Notes(), set(), _NOT_STDLIB))
        return [file for file in found if file.suffix == ".py"]
    if named.is_file():
        files = [named]
    elif named.is_dir():
        files = without_paperwork(sorted(_walk(named, notes, set())), notes)
    elif named.exists():
        raise UsageError(f"{path} is a pipe or a device, and cannot be read twice. Give a file.")
    elif (index := Path(f"{named}.idx")).is_file():  # Megatron names a pair by its prefix.
        files = [index]
    else:
        files = []
        for match in map(Path, sorted(glob.glob(str(named), recursive=True))):  # noqa: PTH207
            files += sorted(_walk(match, notes, set()))
    if not files:
        cause = "holds no files" if named.is_dir() else "does not exist"
        raise UsageError(
            f"{path} {cause}. Give a file, a folder, a glob, or a Hub data set as OWNER/NAME."
        )
    # Megatron's NAME.idx stands for its NAME.bin.
    indices = {x for x in files if x.suffix == ".idx" and x.with_suffix(".bin").is_file()}
    return list(dict.fromkeys(x.with_suffix(".bin") if x in indices else x for x in files))


def _walk(
    path: Path, notes: Notes, seen: set[Path], unwanted: re.Pattern[str] = _LITTER
) -> Iterator[Path]:
    """Yield the files at or under `path`. It follows links, and reads each folder once."""
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        notes.add("skipped # broken link(s), pipe(s) or device(s)", str(path))
        return
    if (real := path.resolve()) in seen:
        notes.add("skipped # link(s) to a folder that is read already", str(path))
        return
    seen.add(real)
    try:
        # A folder is read under its own name, rather than under that of a link to it.
        entries = sorted(path.iterdir(), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        notes.add(f"skipped # folder(s) that cannot be read ({error.strerror})", str(path))
        return
    # A run may write its cache and its logs inside the folder that it trains on.
    names = {entry.name for entry in entries}
    if "CACHEDIR.TAG" in names or {"config.yaml", "metrics.jsonl"} <= names:
        notes.add("skipped # folder(s) of a cache or a run", str(path))
        return
    for entry in entries:
        if is_litter(entry.name) or unwanted.fullmatch(entry.name):
            notes.add("skipped # hidden or temporary file(s) or folder(s)", str(entry))
        else:
            yield from _walk(entry, notes, seen, unwanted)


def without_paperwork(files: list[Path], notes: Notes) -> list[Path]:
    """Drop files such as a README or a licence, if they lie beside files of rows."""

    def is_paperwork(file: Path) -> bool:
        readme = _PAPERWORK.fullmatch(file.name) and kind_of(file) == "text"
        return bool(readme or _METADATA.fullmatch(file.name))

    data = [file for file in files if not is_paperwork(file)]
    if all(kind_of(file) == "text" for file in data):
        return files
    for file in filter(is_paperwork, files):
        notes.add("skipped # file(s) about the data", str(file))
    return data
