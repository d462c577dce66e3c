"""Finds a token cache as an earlier release wrote it, for a run that began on it.

Those releases read some rows otherwise. A cache's name comes from the files that its release would
have read; and under commit 82cefe9, from its own default chat template.
"""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np

from fp8train.data.cache.tokens import EXTENT, CacheManifest, TokenCache
from fp8train.data.chat.template import DEFAULT_LABEL, with_tokens
from fp8train.data.encoders import Encoder
from fp8train.data.readers.data_file import key_of
from fp8train.data.readers.locate import expanded
from fp8train.data.readers.reader import Reader
from fp8train.errors import Failure

_DEFAULT_TEMPLATE = (
    "{{ START }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ END }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_PAPERWORK = re.compile(r"(readme|licen[cs]e).*|(dataset_(infos?|dict)|state)\.json|_SUCCESS", re.I)


def open_released(reader: Reader, encoder: Encoder, root: Path) -> TokenCache | None:
    """Open an earlier release's cache of the source's present files, if it is whole."""
    # Commit 36fe5a4 read all of a folder, whatever its splits.
    files, max_tokens = reader.fingerprint()
    files = files if reader.on_hub else [file.key for file in reader.found]
    folder = root / "tokens" / key_of(2, reader.home(), encoder.fingerprint)
    cache = TokenCache.open(folder / f"{key_of([files, max_tokens])}.json")
    return cache or _of_version_1(reader, encoder, root)


def _of_version_1(reader: Reader, encoder: Encoder, root: Path) -> TokenCache | None:
    source, fingerprint = reader.source, encoder.tokenizer.fingerprint
    if source.max_tokens or source.files or source.format or encoder.fingerprint[1]:
        return None
    if template := encoder.template:
        own = with_tokens(_DEFAULT_TEMPLATE, encoder.tokenizer)
        text = own if template.label == DEFAULT_LABEL else template.source
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        fingerprint += f"/documents/{digest[:16]}"
    hub = [source.path, source.subset, source.split, source.revision]
    for origin in [hub] if reader.on_hub else _listings(reader):
        read = {"from": origin, "text_field": source.text_field, "encoding": source.encoding}
        if cache := _open(root / "tokens" / key_of(1, read, fingerprint)):
            return cache
    return None


def _listings(reader: Reader) -> list[list[list[object]]]:
    """List the sets of files that 82cefe9 may have read. It followed no link to a subfolder."""
    named = expanded(reader.source.path)

    def is_linked(path: Path) -> bool:
        inner = path.parents[: len(path.parts) - len(named.parts) - 1]
        return any(map(os.path.islink, inner))

    unlinked = [file for file in reader.found if not is_linked(Path(file.name))]
    return [
        [
            file.version
            for file in files
            if not (drops and _PAPERWORK.fullmatch(Path(file.name).name))
        ]
        for files in (reader.found, unlinked)
        for drops in (False, True)
    ]


def _open(folder: Path) -> TokenCache | None:
    try:
        stored = json.loads((folder / "manifest.json").read_bytes())
        size, written = stored.pop("shard_tokens"), stored.pop("written")
        manifest = CacheManifest(**stored, masked=stored.get("conversations", 0))
        stops = [min((n + 1) * size, manifest.tokens) for n in range(len(written))]
        width = np.dtype(manifest.dtype).itemsize
        extents = np.array([(stop, 0, n, width) for n, stop in enumerate(stops)], EXTENT)
        cache = TokenCache(folder, manifest, [f"{n:06d}.bin" for n in range(len(stops))], extents)
        touched = [time for _, time in cache.stamps().values()] != written
        return None if (touched or cache.is_small) and cache.has_changed() else cache
    except (OSError, ValueError, TypeError, LookupError, SyntaxError, Failure):
        return None
