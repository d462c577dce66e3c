"""The time and peak memory of `fp8train prepare` on a 1 GB corpus, beside a 100 MB one."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8train.data.readers.locate import find_files


def write_corpus(path: Path, size: int) -> None:
    """Python's standard library, over and over."""
    texts = (file.read_text("utf-8", "replace") for file in itertools.cycle(find_files(None)))
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            text = next(texts)
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)


def measure(suffix: str, size: int, tokenizer: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, f"corpus{suffix}"), size)
        settings = [f"data.path={path}", f"data.cache_dir={folder}", f"data.tokenizer={tokenizer}"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "fp8train", "prepare", *settings], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("prepare failed")
        unit = 1 if sys.platform == "darwin" else 1024
        return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="bytes")
    tokenizer = parser.parse_args().tokenizer
    for suffix in (".txt", ".jsonl"):
        small, large = (measure(suffix, size, tokenizer) for size in (10**8, 10**9))
        print(
            f"{suffix:<7} {small[0]:.1f} s -> {large[0]:.1f} s ({large[0] / small[0]:.1f} x)   "
            f"{small[1]:.0f} MB -> {large[1]:.0f} MB ({large[1] / small[1]:.2f} x)"
        )


if __name__ == "__main__":
    main()
