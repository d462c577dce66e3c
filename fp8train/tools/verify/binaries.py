"""Takes each Mosaic kernel's binary out of a compiled program.

JAX has no call for this. Mosaic's own dumps go to the standard output, do not say which call a
kernel serves, and are silent about one that comes from a cache. So this reads the serialized
executable: a Riegeli file, in which each kernel's CUDA ELF image follows the kernel's hash.
"""

import re
import struct
from collections.abc import Collection, Iterator

import jax
import pyarrow

_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BLOCK, _BLOCK_HEADER = 2**16, 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")  # the size of its data, and its kind
_CUDA_ELF = re.compile(rb"\x7fELF\x02\x01\x01.{11}\xbe\x00", re.DOTALL)
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")  # where the segments' and the sections' lie, and sizes


def binaries(compiled: jax.stages.Compiled, hashes: Collection[bytes]) -> dict[bytes, bytes]:
    """Return the CUDA binary of each kernel that has one of these hashes, and can be found."""
    found: dict[bytes, bytes] = {}
    executable = compiled.runtime_executable()
    for chunk in _chunks(executable.serialize()) if hashes and executable else ():
        for own in set(hashes) - set(found):
            if (at := chunk.find(own)) >= 0 and (image := _CUDA_ELF.search(chunk, at)):
                segments, sections, *sizes = _ELF_TABLES.unpack_from(chunk, image.start())
                size = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
                found[own] = chunk[image.start() : image.start() + size]
    return {own: image for own, image in found.items() if b"_mosaic_gpu_kernel" in image}


def _chunks(serialized: bytes) -> Iterator[bytes]:
    """Yield each chunk's records, decompressed. From jax 0.11, one is another such file."""
    blocks = range(serialized.find(_SIGNATURE), len(serialized), _BLOCK)
    data, at = b"".join(serialized[x + _BLOCK_HEADER : x + _BLOCK] for x in blocks), 0
    while at + _CHUNK_HEADER.size <= len(data):
        size, kind = _CHUNK_HEADER.unpack_from(data, at)
        start = at + _CHUNK_HEADER.size
        at = start + size
        records = data[start:at]
        if kind + records[:1] == b"rs":  # Snappy has compressed their lengths, and then them.
            lengths, start = _varint(data, start + 1)
            whole, start = _varint(data, start + lengths)
            records = pyarrow.decompress(data[start:at], whole, "snappy", asbytes=True)
        yield from _chunks(records) if _SIGNATURE in records else [records]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at `at`, and where it ends."""
    end = next(end for end in range(at, len(data)) if data[end] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[at:end])), end
