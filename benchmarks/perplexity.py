"""A pretrained model's perplexity in each precision, and through each KV cache."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.dialogue import SMOL, speeches
from benchmarks.runs import ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--caches", nargs="*", default=["bf16", "fp8"])
    parser.add_argument("--recipes", nargs="*", default=["bf16", "fp8", "fp8_block", "mxfp8"])
    parser.add_argument("--characters", type=int, default=12_000, help="of Tiny Shakespeare's end")
    parser.add_argument("--seq-len", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("\n\n".join(speeches())[-args.characters :])
        for flag, names in (("--cache", args.caches), ("--precision", args.recipes)):
            baseline = None
            for name in names:
                got = ask("eval", args.model, "--data", text, "--seq-len", args.seq_len, flag, name)
                baseline = baseline or got["perplexity"]
                print(f"{flag:<12}{name:<10} perplexity {got['perplexity']:.3f}", end=" ")
                print(f"{got['perplexity'] / baseline - 1:+.2%}", end=" ")
                print(f"over {got['tokens']:,} tokens", flush=True)


if __name__ == "__main__":
    main()
