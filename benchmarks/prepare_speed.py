"""The rate of `prepare` with a real tokenizer, beside other ways to tokenize the same file.

Each is a whole command, start-up included, and the best of some rounds that take turns.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from benchmarks.prepare_scaling import Cost, prepare, run, write_corpus
from fp8train.data.cache.workers import available_cores
from fp8train.hub import ModelFiles

_LOAD = """
import itertools, json, sys
import numpy as np, tokenizers
def load():
    loaded = tokenizers.Tokenizer.from_file(sys.argv[2])
    return loaded.compile() if hasattr(loaded, "compile") else loaded
"""
BARE = f"""{_LOAD}
tokenizer = load()
with open(sys.argv[1]) as file:
    while lines := list(itertools.islice(file, 1000)):
        found = tokenizer.encode_batch([json.loads(line)["text"] for line in lines])
        np.concatenate([np.array(x.ids, np.uint16) for x in found])
"""
MAPPED = f"""{_LOAD}
import datasets
datasets.disable_progress_bars()
held = []
def encode(rows):
    held[:] = held or [load()]
    return {{"ids": [x.ids for x in held[0].encode_batch(rows["text"])]}}
rows = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[3])
rows.map(encode, batched=True, num_proc=2, remove_columns="text")
"""

Rival = Callable[[Path], Cost]
"""Tokenizes the file, with its cache in the given new folder."""


def write_chats(path: Path, count: int, turns: Callable[[], int]) -> None:
    """Conversations whose messages are 100 to 1,000 characters of Python's standard library."""
    write_corpus(path.with_suffix(".txt"), 10**7)
    text, rng = path.with_suffix(".txt").read_text("utf-8"), random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            roles = itertools.islice(itertools.cycle(["user", "assistant"]), turns())
            starts = ((role, rng.randrange(len(text) - 1000)) for role in roles)
            own = [
                {"role": role, "content": text[at : at + rng.randrange(100, 1000)]}
                for role, at in starts
            ]
            file.write(json.dumps({"messages": own}) + "\n")


def race(title: str, rivals: dict[str, Rival], rounds: int) -> None:
    costs: dict[str, list[Cost]] = {name: [] for name in rivals}
    for _, name in itertools.product(range(rounds), rivals):
        with tempfile.TemporaryDirectory() as folder:
            costs[name].append(rivals[name](Path(folder)))
    best = {name: min(own) for name, own in costs.items()}
    ours = best["prepare"]
    source = json.loads(ours.output)["sources"][0]
    print(f"{title}: {source['tokens']:,} tokens")
    for name, cost in best.items():
        same = name == "earlier" and source["digest"] in cost.output
        print(
            f"  {name:<14}{cost.seconds:6.1f} s {source['tokens'] / cost.seconds / 1e6:6.2f}M/s "
            f"{cost.megabytes:6.0f} MB   prepare is {cost.seconds / ours.seconds:.2f} x as fast"
            + "; the same tokens"
            * same
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, default=300, help="of text")
    parser.add_argument("--conversations", type=int, default=20_000, help="of 2 to 10 messages")
    parser.add_argument("--earlier", metavar="CHECKOUT", help="also time this one's prepare")
    parser.add_argument("--messages", type=int, nargs="*", default=[1000, 10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    definition = ModelFiles(args.tokenizer).find("tokenizer.json")
    settings = [f"data.tokenizer={args.tokenizer}", "seq_len=4096", "data.val_fraction=0"]
    print(f"{args.tokenizer}, on {available_cores()} cores, tokenizers {version('tokenizers')}")

    def preparing(path: Path, *, earlier: bool = True) -> dict[str, Rival]:
        rivals = {"prepare": lambda cache: run(prepare(path, cache, *settings))}
        if args.earlier and earlier:
            rivals["earlier"] = lambda cache: run(prepare(path, cache, *settings), cwd=args.earlier)
        return rivals

    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, "rows.jsonl"), args.megabytes * 10**6)
        others = {
            "bare script": lambda cache: run(["-c", BARE, path, definition]),
            "datasets.map": lambda cache: run(["-c", MAPPED, path, definition, cache]),
        }
        race("text", preparing(path, earlier=False) | others, args.rounds)
        rng = random.Random(0)
        write_chats(path, args.conversations, lambda: 2 * rng.randint(1, 5))
        race("conversations", preparing(path), args.rounds)
        for turns in args.messages:  # The earlier one refuses over 1,000.
            write_chats(path, 2, itertools.repeat(turns).__next__)
            race(f"two of {turns:,} messages", preparing(path, earlier=turns <= 1000), 1)


if __name__ == "__main__":
    main()
