"""`files.json`: a checkpoint's list of its own files, which shows damage before Orbax reads any."""

import json
import zlib
from pathlib import Path

from fp8train.files import flush, write_atomically

NAME = "files.json"
_SUMMED_BYTES = 2**22  # Larger files hold arrays, whose own checksums are taken on the devices.


def write_inventory(checkpoint: Path) -> None:
    """Write a checkpoint's `files.json`, with each file's size and each small file's CRC.

    It also flushes each file, so that a checkpoint that has its name outlives a power cut.
    """
    paths = sorted(checkpoint.rglob("*"))
    for path in paths:
        flush(path)
    files = {str(path.relative_to(checkpoint)): _entry(path) for path in paths if path.is_file()}
    write_atomically(checkpoint / NAME, json.dumps(files))


def find_damage(checkpoint: Path) -> str | None:
    """Describe the first file that is not as listed, or return None.

    The list is optional: a checkpoint that has none passes.
    """
    try:
        files = dict(json.loads((checkpoint / NAME).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return f"its {NAME} is unreadable"
    for name, entry in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if _entry(checkpoint / name) != entry:
            return f"{name} does not match its size or checksum"
    return None


def _entry(path: Path) -> list[int]:
    size = path.stat().st_size
    return [size, zlib.crc32(path.read_bytes())] if size <= _SUMMED_BYTES else [size]
