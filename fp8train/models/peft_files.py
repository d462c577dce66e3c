"""A PEFT adapter's two files: its settings, checked, and its tensors by kind. Needs no JAX."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from fp8train.config.lora import SITES, Rank
from fp8train.config.model import ModelConfig
from fp8train.config.parse import CountOrZero, Positive, convert
from fp8train.errors import UsageError
from fp8train.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles
from fp8train.models.weight_files import (
    EMBEDDING,
    HEAD,
    WIDE_TYPES,
    TensorEntry,
    entries_in,
    plain_name,
)

PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_MATRIX = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_TABLES = (EMBEDDING, HEAD)
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # Others change the base too.
}
# The keys that we follow, that the tensors show, or that matter only in PEFT's own training.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules"
    r"|target_parameters|layers_to_transform|bias|modules_to_save|trainable_token_indices"
    r"|ensure_weight_tying|base_model_name_or_path|revision|inference_mode|auto_mapping"
    r"|megatron_core|qalora_group_size|(eva|runtime)_config|.*version|unsloth.*"
)


class Pair(NamedTuple):
    """A module's two matrices. Its weight gains B @ A, times a scale."""

    a: TensorEntry
    b: TensorEntry
    module: str  # as the adapter names it
    of_embedding: bool  # whose weight is the transpose of that


class PeftFiles:
    """A LoRA adapter's `pairs`, and the tensors and the tokens' `rows` that it holds whole."""

    def __init__(self, files: ModelFiles) -> None:
        assert files.base
        self.label, self.base, self.config = files.name, files.base, files.json(ADAPTER_CONFIG)
        try:
            self._read_settings()
        except UsageError as error:
            raise UsageError(f"the {ADAPTER_CONFIG} of {self.label}: {error}") from None
        if (path := files.find(ADAPTER_WEIGHTS)) is None:
            raise UsageError(
                f"{self.label} has no {ADAPTER_WEIGHTS}. A pickle is never loaded: save it "
                "again with PEFT, which writes safetensors."
            )
        self.pairs: dict[str, Pair] = {}  # Each is under the `plain_name` of its module or tensor.
        self.replaced: dict[str, TensorEntry] = {}
        self.rows: dict[str, TensorEntry] = {}
        found, of_base = {x.name: x for x in entries_in(path)}, self.base.json("config.json")
        for name, entry in found.items():
            plain = plain_name(name.removeprefix(PREFIX), of_base)
            if entry.dtype not in WIDE_TYPES:
                raise UsageError(
                    f"{name} of {self.label} is stored as {entry.dtype}, which is not implemented."
                )
            if match := _MATRIX.fullmatch(name):
                a, b = (found.get(name[: match.start(3)] + x + name[match.end(3) :]) for x in "AB")
                if not (a and b):
                    raise UsageError(
                        f"{name} of {self.label} lacks its other matrix. Save it again."
                    )
                module = plain[: len(plain) - len(name) + match.end(1)]
                self.pairs[module] = Pair(a, b, match[1].removeprefix(PREFIX), bool(match[2]))
            elif plain.endswith(ROWS_SUFFIX):
                self.rows[f"{plain.removesuffix(ROWS_SUFFIX)}.weight"] = entry
            else:
                self.replaced[re.sub(r"\.(token_adapter|base_layer)\b", "", plain)] = entry

    def _read_settings(self) -> None:
        config = self.config
        for key, value in {"peft_type": "none", **config}.items():
            if value and not _KNOWN.fullmatch(key) and value not in _IMPLEMENTED.get(key, ()):
                shown = key if isinstance(value, dict | list) else f"{key}={value}"
                raise UsageError(
                    f"{shown} is not implemented: only plain LoRA is. Merge the adapter with "
                    "PEFT's merge_and_unload, and give that model."
                )
        self.rank = convert(Rank, config.get("r", 8), "r")
        self._alpha = convert(Positive, config.get("lora_alpha", 8), "lora_alpha")
        self._alphas = convert(
            dict[str, Positive], config.get("alpha_pattern") or {}, "alpha_pattern"
        )
        tokens = config.get("trainable_token_indices")
        by_table = tokens if isinstance(tokens, dict) else {"embed_tokens": tokens}
        self._tokens = convert(
            dict[str, tuple[CountOrZero, ...]], by_table, "trainable_token_indices"
        )

    def scale(self, module: str, rank: int) -> float:
        """Return what multiplies B @ A in a module, or a parameter, that has this rank."""
        try:
            own = (x for key, x in self._alphas.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = next(own, self._alpha)
        except re.error as error:
            raise UsageError(
                f"the alpha_pattern of {self.label} is no regular expression."
            ) from error
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def tokens_of(self, table: str) -> tuple[int, ...]:
        """Return the tokens whose rows it holds for a table. A tied head has the embedding's."""
        by_name = {name.rpartition(".")[2]: ids for name, ids in self._tokens.items()}
        return by_name.get(table.split(".")[-2], by_name.get("embed_tokens", ()))

    @property
    def tokens(self) -> set[int]:
        return {token for ids in self._tokens.values() for token in ids}

    @property
    def table_rows(self) -> int | None:
        """The rows of an embedding that it holds whole, which may be more than its base has."""
        entry = self.replaced.get(EMBEDDING)
        return entry.shape[0] if entry and entry.shape else None

    @property
    def unties(self) -> bool:
        """Whether it leaves the embedding and the head different, if they were one."""
        whole = [self.replaced[name] for name in _TABLES if name in self.replaced]
        differ = len(whole) == 1 or any((x.read() != whole[0].read()).any() for x in whole[1:])
        return differ or any(name.removesuffix(".weight") in self.pairs for name in _TABLES)

    def around(self, base: ModelConfig) -> ModelConfig:
        """Return the model that this adapter makes of its `base`."""
        rows = max(self.table_rows or base.vocab_size or 0, max(self.tokens, default=0) + 1)
        return replace(
            base, vocab_size=rows, tie_embeddings=base.tie_embeddings and not self.unties
        )

    def sites(self) -> list[str] | None:
        """Return the `lora.sites` that cover its projections, or None if that takes them all."""
        names = {module.rpartition(".")[2] for module in self.pairs}
        names &= set() if self.config.get("target_parameters") else names
        sites = [site for site, theirs in SITES.items() if names.intersection(theirs)]
        known = names <= {name for theirs in SITES.values() for name in theirs}
        return sites if known and 0 < len(sites) < len(SITES) else None

    @property
    def settings(self) -> dict[str, Any]:
        """The `lora` section under which it goes on training."""
        return {
            "rank": self.rank,
            "alpha": self.scale("", self.rank) * self.rank,
            "sites": self.sites(),
        }
