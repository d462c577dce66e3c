"""Fine-tunes a pretrained model on Shakespeare's dialogue, for the same steps in each recipe.

The first recipe is the baseline. An interrupted benchmark resumes from its --runs folder.
"""

import argparse
from pathlib import Path

from benchmarks.dialogue import SMOL, speeches, write_dialogue
from benchmarks.runs import AS_CONFIGURED, ask, train

SEQ_LEN, LONGEST = 64, 150  # tokens in a row, and characters in an exchange that fits it
HELD_OUT = 400  # speeches, from the end
QUESTIONS = ("ROMEO:\nWhat light is that?", "KING:\nWho comes here, and with what news?")


def decodes_alike(run: Path) -> None:
    """Export the run, and hold the answers of `transformers` to ours, both in float32."""
    from benchmarks import reference

    out = Path(ask("export", run, "--out", f"{run}.export")["out"])
    flags = ["--chat", "--precision", "fp32", "--max-tokens", 32]
    found = ask("generate", run, *flags, *(f"--prompt={question}" for question in QUESTIONS))
    for ours in found["completions"]:
        asked = [{"role": "user", "content": ours["prompt"]}]
        ids = reference.tokenizer(out).apply_chat_template(asked, add_generation_prompt=True)
        if reference.greedy(out, ids["input_ids"], 32) != ours["tokens"]:
            raise SystemExit(f"transformers answers {ours['prompt']!r} differently")
        print(f"the same {len(ours['tokens'])} tokens, stopped={ours['stopped']}: {ours['text']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--experiment", choices=["finetune", "lora"], default="finetune")
    parser.add_argument("--recipes", default="bf16,fp8")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--export", action="store_true", help="needs the reference extra")
    parser.add_argument("--runs", type=Path, default=Path("runs/finetune"))
    args = parser.parse_intermixed_args()
    lines = speeches()
    data = write_dialogue(args.runs / "train.jsonl", lines[:-HELD_OUT], LONGEST)
    held_out = write_dialogue(args.runs / "val.jsonl", lines[-HELD_OUT:], LONGEST)
    common = [
        f"experiment={args.experiment}",
        f"model.pretrained={args.model}",
        f"seq_len={SEQ_LEN}",
    ]
    common += [f"data.path={data}", f"data.val_path={held_out}"]
    common += [f"{key}={args.steps}" for key in ("steps", "eval.every", "checkpoint.every")]

    def score(source: object) -> str:
        got = ask("eval", source, "--data", held_out, "--seq-len", SEQ_LEN, "--precision", "bf16")
        return f"{got['loss']:.4f} over {got['tokens']:,} tokens"

    baseline = None
    if not args.export:
        print(f"before     validation loss {score(args.model)}", flush=True)
    for recipe in args.recipes.split(","):
        run = args.runs / "_".join([args.experiment, *args.overrides, recipe, str(args.steps)])
        loss = train(run, AS_CONFIGURED, *common, *args.overrides, f"precision={recipe}")[
            "val_loss"
        ]
        baseline = baseline or loss
        print(f"{recipe:<10} validation loss {loss:.4f} {loss / baseline - 1:+.2%}", flush=True)
        if args.export:
            decodes_alike(run)
        elif recipe != "bf16":
            print(f"{'':<10} its weights, run in bf16: {score(run)}", flush=True)


if __name__ == "__main__":
    main()
