"""How a model reads and ends a text: its tokenizer, chat template and stop tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8train.data.chat.template import ChatTemplate
from fp8train.data.corpus import Corpus
from fp8train.data.examples.mixed import Examples
from fp8train.data.tokenizer import Tokenizer, load_tokenizer
from fp8train.data.tokenizer_files import DEFINITION, SETTINGS, TEMPLATE
from fp8train.files import write_atomically
from fp8train.hub import ModelFiles

GENERATION = "generation_config.json"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# With these, `transformers` would rebuild the tokenizer, and not take its definition as it is.
_REBUILDING = ("auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy")


@dataclass(frozen=True)
class TextFormat:
    """A tokenizer, with the settings that go with it."""

    tokenizer: Tokenizer
    generation: dict[str, Any]  # the model's generation_config.json
    chat: ChatTemplate | None = None  # if it was trained here on conversations

    @classmethod
    def of_files(cls, files: ModelFiles, begun_with: str | None = None) -> "TextFormat":
        return cls(load_tokenizer(files.name, begun_with), _generation(files))

    @classmethod
    def of_corpus(cls, data: Corpus | Examples, pretrained: str | None) -> "TextFormat":
        """Return the format of a run on `data`, with the stop tokens of the model `pretrained`."""
        generation = _generation(ModelFiles(pretrained)) if pretrained else {}
        return cls(data.tokenizer, generation, data.template)

    def template(self) -> ChatTemplate:
        return self.chat or ChatTemplate(self.tokenizer)

    def stop_ids(self, template: ChatTemplate | None = None) -> list[int]:
        """Return the model's stop tokens (or else the end token), and the one after an answer."""
        declared = self.generation.get("eos_token_id")
        listed = declared if isinstance(declared, list) else [declared]
        ids = [n for n in listed if isinstance(n, int)] or self.tokenizer.end
        template = template or self.chat
        return list(dict.fromkeys(ids + (template.stop if template else [])))

    def token_ids(self) -> dict[str, Any]:
        """Return the special tokens' ids, for config.json and generation_config.json."""
        stops, start = self.stop_ids(), self.tokenizer.start
        declared = {key: self.generation.get(key) for key in _TOKEN_KEYS}
        ids = {"bos_token_id": start[0]} if start and declared["bos_token_id"] is None else {}
        return declared | ids | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}

    def write(self, folder: Path, *, ends_with_answer: bool = False) -> None:
        """Write the tokenizer's files, as `transformers` and `of_files` read them.

        `ends_with_answer` makes the token that ends an answer the tokenizer's own end token.
        """
        tokenizer = self.tokenizer
        settings = {k: v for k, v in tokenizer.settings.items() if k not in _REBUILDING}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        # Training matched special tokens in the template, so `transformers` must too.
        settings.pop("split_special_tokens", None)
        settings.setdefault("clean_up_tokenization_spaces", False)
        if end := (ends_with_answer and self.template().stop) or tokenizer.end:
            settings["eos_token"] = tokenizer.spelling(end)
        if self.chat and self.chat.for_tools() is self.chat:
            settings["chat_template"] = self.chat.source
        generation = {
            k: v for k, v in (self.generation | self.token_ids()).items() if v is not None
        }
        generation.pop("_from_model_config", None)
        folder.mkdir(exist_ok=True)
        write_atomically(folder / DEFINITION, json.dumps(tokenizer.definition))
        write_atomically(folder / SETTINGS, json.dumps(settings, indent=2) + "\n")
        write_atomically(folder / GENERATION, json.dumps(generation, indent=2) + "\n")
        if isinstance(template := settings.get("chat_template"), str):
            write_atomically(folder / TEMPLATE, template)


def _generation(files: ModelFiles) -> dict[str, Any]:
    config = files.json("config.json")  # First, since it ties a name on the Hub to a commit.
    if files.find_optional(GENERATION):
        return files.json(GENERATION)
    if files.base:
        return _generation(files.base)
    nested = inner if isinstance(inner := config.get("text_config"), dict) else {}
    return {key: config.get(key, nested.get(key)) for key in _TOKEN_KEYS}
