"""Opens a source's token cache, and first tokenizes what it lacks, on all processes of the run."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from fp8train.data.cache.assignments import Assignment, carry_out, next_assignments
from fp8train.data.cache.chunks import Catalog, Chunk, ChunkWriter, join, list_chunks
from fp8train.data.cache.tokens import TokenCache
from fp8train.data.cache.workers import available_cores, run_in_workers
from fp8train.data.encoders import Encoder, NeedsPacking
from fp8train.data.notes import Notes
from fp8train.data.readers.data_file import DataFile, Reading, key_of
from fp8train.data.readers.reader import Reader
from fp8train.errors import Failure, warn
from fp8train.files import make_folder
from fp8train.parallel.cluster.group import Group, current_group

VERSION = 3  # Raise it when the same file may give other tokens, or other batches.

OnProgress = Callable[[str, int, float], None]
"""A callback that takes the activity, its tokens so far, and the share that is done."""


@dataclass
class CacheBuilder:
    """Builds one source's cache under one encoder. All processes call `open` together."""

    reader: Reader
    encoder: Encoder
    root: Path
    workers: int | None
    progress: OnProgress

    def __post_init__(self) -> None:
        home = key_of(VERSION, self.reader.home(), self.encoder.fingerprint)
        self._folder = self.root / "tokens" / home
        self._index = self._folder / f"{key_of(self.reader.fingerprint())}.json"
        self._damaged: set[tuple[str, int]] = set()
        self._cache: TokenCache | None = None

    def existing(self) -> TokenCache | None:
        """Return the cache if it is built and whole."""
        self._cache = self._cache or TokenCache.open(self._index)
        return self._cache

    def open(self) -> TokenCache:
        """Return the cache, built if need be. Raises `NeedsPacking` on all processes or none."""
        group = current_group()
        if not all(group.gather(bool(self.existing()))):
            with self._locked() if group.leads else contextlib.nullcontext():
                if not group.decide(lambda: bool(self.existing())):  # Another command built it.
                    self._tokenize(group)
                    if group.leads:
                        self._finish()
            group.meet()
            if not self.existing():  # This host does not see the folder of process 0.
                with self._locked():
                    if not self.existing():
                        self._finish()
        assert self._cache
        largest, where = self._cache.manifest.largest
        self.encoder.check_id(largest, where or self.reader.label)
        return self._cache

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._make_folder()
        lock = filelock.FileLock(self._folder / "lock")
        try:
            held = lock.acquire(timeout=3)
        except filelock.Timeout:
            warn(f"waiting for another command, which is writing to {self._folder}.")
            held = lock.acquire()
        with held:
            yield

    def _make_folder(self) -> None:
        make_folder(self._folder, "data.cache_dir")
        if not (tag := self._folder.parent / "CACHEDIR.TAG").exists():
            tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")

    def _finish(self) -> None:
        """Tokenize what is still missing or is damaged, alone; and write the index."""
        label, most = self.reader.label, self.reader.source.max_tokens
        progress = functools.partial(self.progress, f"checking {label}")
        for _ in range(2):
            cache = join(self._folder, self._tokenize(Group()), most, progress)
            if isinstance(cache, TokenCache):
                break
            warn(f"part of the token cache of {label} is damaged; building it again.")
            self._damaged |= cache
        else:
            raise Failure(
                f"{self._folder} does not give back what is written there. Check the disk."
            )
        if not len(cache):
            raise self.reader.refusal_of_nothing(Notes(cache.manifest.notes))
        cache.save(self._index)
        shutil.rmtree(self._folder / "downloads", ignore_errors=True)
        self._cache = cache

    def _tokenize(self, group: Group) -> list[list[Chunk]]:
        """Write chunks until process 0 sees all that are needed, and return each file's."""
        if (reader := self.reader).on_hub:  # One process asks for its files, and tells the others.
            found = group.decide(lambda: list(map(dataclasses.asdict, reader.files)))
            reader.files = [DataFile(**file) for file in found]
        files, most, before = reader.files, reader.source.max_tokens, None
        keys = [file.key for file in files]
        neighbours = group.hosts.count(group.hosts[group.index])
        own = self.workers or max(available_cores() // neighbours, 1)
        workers = sum(group.gather(own))
        while True:
            catalog = list_chunks(self._folder, self._damaged)
            written = [  # each file's chunks from its start, up to the first that is missing
                [own[n] for n in itertools.takewhile(own.__contains__, itertools.count())]
                for own in (catalog[key] for key in keys)
            ]
            planned = next_assignments(files, written, most, workers)
            assigned = [Assignment(*x) for x in group.decide(planned.copy)]
            if not assigned:
                return written
            if assigned == before:  # Process 0 does not see what the others have written.
                if group.count > 1:
                    return written
                raise Failure(f"{reader.label} changed while it was read. Run the command again.")
            refusal, tokens = None, sum(chunk.tokens for chunks in written for chunk in chunks)
            try:
                self._run(assigned[group.index :: group.count], catalog, own, tokens)
            except NeedsPacking as error:
                refusal = str(error)
            if refusal := next(filter(None, group.gather(refusal)), None):
                raise NeedsPacking(refusal)
            if group.count > 1 and not most:
                return written
            before = assigned

    def _run(self, assigned: list[Assignment], catalog: Catalog, workers: int, tokens: int) -> None:
        """Carry out this process's assignments, and delete each file's downloads once read."""
        if not assigned:
            return
        self._make_folder()
        reader, downloads = self.reader, self._folder / "downloads"

        def arguments(work: Assignment) -> tuple[Assignment, list[tuple[Reading, set[int]]]]:
            files = reader.files[work.start : work.stop]
            return work, [(reader.reading(x, downloads), set(catalog[x.key])) for x in files]

        shares, left = [0.0] * len(assigned), {work.start: work.parts for work in assigned}
        total, done, most = sum(work.weight for work in assigned), 0.0, reader.source.max_tokens
        write = functools.partial(carry_out, ChunkWriter(self._folder, self.encoder))
        reports = run_in_workers(write, map(arguments, assigned), min(workers, len(assigned)))
        with contextlib.closing(reports):
            for index, report in reports:
                work, (more, share) = assigned[index], report or (0, 1.0)
                done += (share - shares[index]) * work.weight
                tokens, shares[index] = tokens + more, share
                share = min(tokens / most if most else done / total, 1)
                self.progress(f"tokenizing {reader.label}", tokens, share)
                left[work.start] -= report is None
                if reader.is_remote and not (left[work.start] or work.limit):
                    for file in reader.files[work.start : work.stop]:
                        shutil.rmtree(downloads / file.key, ignore_errors=True)
