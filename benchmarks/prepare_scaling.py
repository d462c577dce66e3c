"""How `prepare` grows with the corpus, what a kill costs, and how long a start takes."""

import argparse
import concurrent.futures
import itertools
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fp8train.data.cache.workers import available_cores
from fp8train.data.readers.locate import find_files

SMALL_MODEL = ["model.layers=1", "model.width=32", "precision=bf16", "mesh=1x1", "steps=1"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process
    output: str


def write_corpus(path: Path, size: int) -> None:
    """Python's standard library, over and over, in documents of 4,000 characters."""
    texts = (file.read_text("utf-8", "replace") for file in itertools.cycle(find_files(None)))
    documents = (text[at : at + 4000] for text in texts for at in range(0, len(text), 4000))
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            text = next(documents)
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)


def run(arguments: Sequence[object], until: str | None = None, cwd: str | None = None) -> Cost:
    """Run Python with `arguments`. With `until`, the time is up to the line that starts so."""
    start, lines, reached = time.perf_counter(), [], None
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd) as process:
        for line in process.stdout or ():
            lines.append(line)
            reached = reached or (until and line.startswith(until) and time.perf_counter())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    seconds = (reached or time.perf_counter()) - start
    return Cost(seconds, usage.ru_maxrss * unit / 1e6, "".join(lines))


def prepare(path: Path, cache: Path, *settings: str) -> list[str]:
    own = [f"data.path={path}", f"data.cache_dir={cache}", *settings]
    return ["-m", "fp8train", "prepare", *own, "--json"]


def growth(tokenizer: str, size: int) -> None:
    for suffix, settings in ((".txt", []), (".jsonl", []), (".jsonl", ["data.pack=true"])):
        costs = []
        for own in (size, 10 * size):
            with tempfile.TemporaryDirectory() as folder:
                write_corpus(path := Path(folder, f"corpus{suffix}"), own)
                costs.append(run(prepare(path, Path(folder), *settings, tokenizer)))
        small, large = costs
        print(
            f"{' '.join([suffix, *settings]):<22} {small.seconds:.1f} s -> {large.seconds:.1f} s "
            f"({large.seconds / small.seconds:.1f} x)   {small.megabytes:.0f} MB -> "
            f"{large.megabytes:.0f} MB ({large.megabytes / small.megabytes:.2f} x)"
        )


def predict(tokenizer: str, size: int) -> None:
    """The time for 100 billion tokens on 64 cores, which share the tokenizing and not the check."""
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, "corpus.jsonl"), 10 * size)
        command = prepare(path, Path(folder), tokenizer)
        whole, idle = run(command), run(command)
        for index in Path(folder).glob("tokens/*/*.json"):
            index.unlink()
        checked = run(command)
    tokens = json.loads(whole.output)["tokens"]
    each = tokens / (whole.seconds - checked.seconds) / available_cores()
    checking = tokens / (checked.seconds - idle.seconds)
    print(
        f"a core tokenizes {each / 1e6:.1f}M tokens/s, and checks {checking / 1e6:.0f}M. Predicted "
        f"for 100B on 64 cores: {1e11 / each / 64 / 60:.1f} + {1e11 / checking / 60:.1f} minutes"
    )


def kill(tokenizer: str, size: int) -> None:
    """Ten files, whole; and then killed at half of that time, and run again."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(10):
            write_corpus(folder / f"{number}.jsonl", size)
        whole = run(prepare(folder / "*.jsonl", folder / "whole", tokenizer))
        command = prepare(folder / "*.jsonl", folder / "killed", tokenizer)
        with subprocess.Popen([sys.executable, *command]) as process:
            time.sleep(whole.seconds / 2)
            process.kill()
        again = run(command)
        digests = {json.loads(x.output)["sources"][0]["digest"] for x in (whole, again)}
        sizes = [
            sum(x.stat().st_size for x in folder.glob(f"{n}/*/*/*.bin"))
            for n in ("whole", "killed")
        ]
    print(
        f"whole {whole.seconds:.1f} s; after a kill halfway {again.seconds:.1f} s; written twice "
        f"{sizes[1] / sizes[0] - 1:.1%}; the same tokens: {len(digests) == 1}"
    )


def write_made_up(prefix: Path, documents: int) -> None:
    """Documents of 2 to 62 random tokens, in Megatron's format."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 63, documents, np.int32)
    with prefix.with_suffix(".bin").open("wb") as file:
        for some in np.array_split(lengths, 100):
            file.write(rng.bytes(int(some.sum())))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 1, documents, documents + 1)
    tables = (lengths, lengths.cumsum(dtype=np.int64) - lengths, np.arange(documents + 1))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(x.tobytes() for x in tables))


def start(documents: int) -> None:
    """From the command to the line of step 1, with the cache built. The best of three."""
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), (1000, documents)
        for count in counts:  # In a process of its own: a child's peak starts at its parent's.
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                pool.submit(write_made_up, folder / str(count), count).result()
        for pack in ("data.pack=false", "data.pack=true"):
            costs: dict[int, list[Cost]] = {count: [] for count in counts}
            built = [run(prepare(folder / str(count), folder, pack)) for count in counts][-1]
            for attempt, count in itertools.product(range(3), counts):
                own = [f"data.path={folder}/{count}", f"data.cache_dir={folder}", pack]
                own += [f"run_dir={folder}/{pack}{attempt}-{count}", "eval.max_tokens=128"]
                costs[count].append(run(["-m", "fp8train", "train", *SMALL_MODEL, *own], "step 1"))
            tiny, large = (min(costs[count]) for count in counts)
            print(
                f"{pack:<16} {counts[0]:,} documents: {tiny.seconds:.1f} s, {tiny.megabytes:.0f} MB"
                f"   {documents:,}: {large.seconds:.1f} s, {large.megabytes:.0f} MB"
                f"   (prepared in {built.seconds:.0f} s, {built.megabytes:.0f} MB)"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--megabytes", type=int, default=100, help="of the smaller corpus")
    parser.add_argument("--documents", type=int, default=10**7, help="of the made-up cache")
    args = parser.parse_args()
    for measure in (growth, predict, kill):
        measure(f"data.tokenizer={args.tokenizer}", args.megabytes * 10**6)
    start(args.documents)


if __name__ == "__main__":
    main()
