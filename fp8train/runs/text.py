"""Reads the tokenizer, the chat template and the stop tokens that a run has kept."""

from pathlib import Path

from fp8train.data.text_format import TextFormat
from fp8train.data.tokenizer import load_tokenizer
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles
from fp8train.runs.folder import TEXT_FILES, read_config


def text_of_run(run: Path, fingerprint: str) -> TextFormat:
    """Open a run's text format. `fingerprint` is its tokenizer's, as a checkpoint has it."""
    if (run / TEXT_FILES).is_dir():
        return TextFormat.of_files(ModelFiles(str(run / TEXT_FILES)), fingerprint)
    # A run of an earlier release kept only its tokenizer's name.
    name = "bytes"
    if fingerprint != name:
        name = read_config(run)["data"]["tokenizer"]
    tokenizer = load_tokenizer(name, fingerprint)
    if tokenizer.fingerprint != fingerprint:
        raise UsageError(f"the tokenizer {name} has changed since {run} used it. Restore it.")
    return TextFormat(tokenizer, {})
