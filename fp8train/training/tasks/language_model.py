"""The task of a language model: predicting each next token."""

from pathlib import Path
from typing import Any

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.data.corpus import Corpus
from fp8train.data.packing import PackedRows
from fp8train.data.sources import Begun, Sources
from fp8train.data.text_format import TextFormat
from fp8train.data.tokenizer import Tokenizer
from fp8train.runs.folder import TEXT_FILES
from fp8train.tracking.data_progress import tokenizing
from fp8train.training import fitting
from fp8train.training.tasks.task import Means, Task


class LanguageModel(Task):
    """A row is `seq_len` tokens, and the last one's target."""

    unit, attends = "tokens", True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(config.model, ModelConfig)
        self._model, self._packed = config.model, bool(config.data.pack)
        self.row_length, self.classes = config.seq_len + 1, config.model.vocab_size

    def open(self, tokenizer: Tokenizer, begun: Begun | None, mesh: Any) -> tuple[Corpus, Config]:
        config, rows = self.config, self.classes or tokenizer.size
        imports = self._model.pretrained and not (config.init_from or config.branch_from)
        extended = config.data.tokenizer != self._model.source
        may_grow = imports and rows < tokenizer.size and (config.lora.rank or extended)
        with tokenizing() as progress:
            sources = Sources(config.data, tokenizer, None if may_grow else self.classes, progress)
            caches = sources.open(begun)[1].values()

            def cut(own: Config) -> Corpus:
                return Corpus(sources, own.seq_len, own.seed, begun, own.data.fill)

            if "seq_len" in config.blanks:
                config = fitting.row_length(
                    config, sum(map(len, caches)), sources.longest_conversation()
                )
            auto = fitting.is_auto(config)
            data, config = fitting.batched(config, mesh, cut) if auto else (cut(config), config)
        if may_grow and (extended or any(x.manifest.largest[0] >= rows for x in caches)):
            config = config.having({"model.vocab_size": tokenizer.size})
        return data, config.having({"data.pack": data.packed or config.data.pack})

    def text_format(self, data: Corpus) -> TextFormat:
        # The stop tokens of a pretrained model mean nothing under another tokenizer.
        name = self.config.data.tokenizer
        own = name == self._model.source or Path(name).name == TEXT_FILES
        return TextFormat.of_corpus(data, name if own else None)

    def backend(self, recipe: Any, device: Any, devices: int) -> Any:
        from fp8train.precision.backend import Backend

        how: Any = {"kernels": self.config.kernels, "unroll": self.config.unroll}
        return Backend.for_transformer(
            self._model, recipe, device, devices=devices, packed=self._packed, **how
        )

    def model(self, recipe: Any, backend: Any, key: Any) -> Any:
        from fp8train.models.transformer import Transformer

        lora = self.config.lora if self.config.lora.rank else None
        return Transformer(self._model, recipe, backend, key, self._packed, lora)

    def evaluate(self, data: Corpus, rows: int, means: Means) -> dict[str, float]:
        """`val_loss` in nats, with the sources weighed as in training; and each one's own."""
        most = self.config.eval.max_tokens
        found = {name: means(data.held_out_batches(name, rows, most)) for name in data.parts}
        losses = {name: scores["loss"] for name, scores in found.items() if scores}
        if not losses:
            return {}
        shares = {name: data.parts[name].share for name in losses}
        mean = sum(shares[name] * loss for name, loss in losses.items()) / sum(shares.values())
        each = {f"val_loss/{name}": loss for name, loss in losses.items() if len(losses) > 1}
        return {"val_loss": mean} | each

    def source_line(self, source: dict[str, Any]) -> str:
        mixed = f"{source['name']} ({source['share']:.0%}), " if source["share"] < 1 else ""
        skipped = f", {source['skipped_rows']:,} with no text skipped" * bool(
            source["skipped_rows"]
        )
        documents = f"{source['documents']:,} document{'s' * (source['documents'] != 1)}"
        copies = f", with {source['held_out_copies']:,} copies" * bool(source["held_out_copies"])
        return (
            f"{mixed}{source['path']}: {documents}{skipped}; {source['training_tokens']:,} tokens, "
            f"{source['held_out_tokens']:,} held out{copies}; {source['epochs']:.3g} epochs"
        )

    def facts(self, data: Corpus, tokens: int) -> tuple[str, list[tuple[str, str]], str]:
        config, model, lines = self.config, self._model, []
        imported = model.pretrained and not (config.init_from or config.branch_from)
        size = f", vocabulary {model.vocab_size:,}" + f", from {model.source}" * bool(imported)
        if packed := [
            p.train_rows for p in data.parts.values() if isinstance(p.train_rows, PackedRows)
        ]:
            fill = sum(rows.fill * rows.count for rows in packed) / data.size
            full = f"{data.size:,} rows, {fill:.1%} full"
            lines.append(("packing", f"{full}; a document attends only to itself"))
        if data.template:
            lines.append(("chat", f"{data.template.label}; the loss is on the answers"))
        return size, lines, f"{config.batch_size} x {config.seq_len:,} tokens, {tokens:,} in all"
