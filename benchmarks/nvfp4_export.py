"""An NVFP4 export of a pretrained model: its size, its loss, and what distillation wins back.

Both parts score the end of Tiny Shakespeare, which the distillation never reads. An interrupted
benchmark goes on from its --runs folder. `served` needs the `reference` extra.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from benchmarks.dialogue import SMOL
from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, ask, reference_data, train
from fp8train.hub import ModelFiles
from fp8train.models.weight_files import entries

TEST_CHARACTERS = 24_000  # few enough tokens for `export` to score them all on a CPU
SEQ_LEN = 256  # of the distillation, and of the losses that judge it
DISTILL = (
    *("objective=distill", "precision=nvfp4_forward", "precision.wide_share=0", AS_CONFIGURED),
    *(f"seq_len={SEQ_LEN}", "batch_size=2", "steps=160"),
    *("optimizer.lr=1e-4", "optimizer.warmup_steps=8", "optimizer.weight_decay=0"),
    *("log.every=1", "eval.every=1000", "eval.max_tokens=512", "diagnostics.every=0"),
    *("checkpoint.every=1000", "checkpoint.best=false"),
)


def exported(source: object, out: Path, *flags: object) -> dict[str, Any]:
    """What `export` reports for NVFP4 in every site. An earlier export is not made again."""
    if not (report := out.with_suffix(".json")).exists():
        done = ask("export", source, "--out", out, "--dtype", "nvfp4", "--max-shift", 1, *flags)
        report.write_text(json.dumps(done))
    done = json.loads(report.read_text())
    assert not done["wide_sites"], done["wide_sites"]
    return done


def served(model: str, runs: Path, overrides: list[str]) -> None:
    """The projections' bytes, and the reported loss beside that in `transformers`."""
    import torch

    from benchmarks import reference

    loss = exported(model, out := runs / "rounded", "--data", runs / "test.txt")["loss"]
    narrow, wide = (
        [x for name, x in entries(ModelFiles(str(own))).items() if "_proj." in name]
        for own in (out, model)
    )
    size, before = sum(x.read().nbytes for x in narrow), sum(2 * math.prod(x.shape) for x in wide)
    print(f"projections: {size:,} bytes, {size / before:.2%} of their {before:,} in bf16")
    print(json.dumps(loss), flush=True)

    ids = reference.tokenizer(out)((runs / "test.txt").read_text())["input_ids"]
    rows = [ids[start : start + 1025] for start in range(0, len(ids) - 1, 1024)]
    theirs, total = reference.model(out, "bfloat16"), 0.0
    assert len(ids) - 1 == loss["tokens"]
    for row in map(torch.tensor, rows):
        logits = theirs(row[None, :-1]).logits[0].float()
        total += float(torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum"))
    mean = total / loss["tokens"]
    print(f"transformers: {mean:.4f}, from which ours is {loss['nvfp4'] / mean - 1:+.2%}")


def distilled(model: str, runs: Path, overrides: list[str]) -> None:
    """The held-out loss: wide, rounded, and distilled. Both exports quantize every site.

    The only loss in training is the KL divergence from the wide model, so no gain is the text's.
    """
    own = [f"model.pretrained={model}", *DISTILL, f"data.path={runs / 'train.txt'}", *overrides]
    train(run := runs / "distilled", *own, variables=KEEP_MEMORY)
    exported(model, runs / "rounded", "--data", runs / "test.txt")
    print(json.dumps(exported(run, runs / "taught")["loss"]), flush=True)
    wide, rounded, taught = (
        ask("eval", source, "--data", runs / "test.txt", "--seq-len", SEQ_LEN)["loss"]
        for source in (model, runs / "rounded", runs / "taught")
    )
    print(f"wide {wide:.4f}, rounded {rounded:.4f}, distilled {taught:.4f}")
    print(f"won back {(rounded - taught) / (rounded - wide):.0%} of what rounding cost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (served, distilled)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*", help="of the distillation")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--runs", type=Path, default=Path("runs/nvfp4_export"))
    args = parser.parse_intermixed_args()
    text, runs = reference_data("shakespeare").read_text(), args.runs.absolute()
    runs.mkdir(parents=True, exist_ok=True)
    (runs / "train.txt").write_text(text[:-TEST_CHARACTERS])
    (runs / "test.txt").write_text(text[-TEST_CHARACTERS:])
    parts[args.part](args.model, runs, args.overrides)


if __name__ == "__main__":
    main()
