"""A LoRA run's adapters in PEFT's format."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError, warn
from fp8train.inference.source import Source
from fp8train.models.family import FAMILIES
from fp8train.models.hub_tensors import HubTensor, tensors
from fp8train.models.lora import DOWN, UP, Lora
from fp8train.models.peft_files import PREFIX, ROWS_SUFFIX
from fp8train.models.stored import Read
from fp8train.models.token_rows import ROWS
from fp8train.models.transformer import stored_parts


class PeftExport:
    """A run's adapters, and any tokens' trained rows, as PEFT names and describes them.

    A tensor that fuses several of our projections gets their adapters side by side, as one of a
    higher rank. `model` is the run's, with the family that it is exported as.
    """

    def __init__(self, source: Source, model: ModelConfig) -> None:
        assert isinstance(source.tuning, Lora) and source.base
        self._lora, self._base = source.tuning.settings, source.base
        self._family = FAMILIES.find(str(model.family), "model.family")
        self._parts = stored_parts(source.model, source.tuning)
        every = tensors(model, stacked=not self._family.adapters_by_expert)
        self._adapted = [x for x in every if self._parts_in(x)]
        self._tables = {table: rows for table, rows in ROWS.items() if rows in self._parts}
        # Over a plain text model, the adapters are exported without opening their base.
        record = self._base.record
        carried = self._base.carried() if "run" in record else None
        self._nested = bool(record.get("nested") or (carried and carried.nested))
        self._began_as = self._base.files().adapter if record.get("adapter") else None

    def tensors(self, read: Read) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each adapter's two matrices, and then any tokens' rows."""
        whole = functools.lru_cache(6)(lambda *which: np.asarray(read(*which)))  # for all experts
        both = {x.name.removesuffix(".down_proj") for x in self._adapted if x.experts}
        for tensor in self._adapted:
            module = tensor.module
            if tensor.experts:  # PEFT wraps the experts once for each weight, the first innermost.
                module = module.rpartition(".")[0]
                module += ".base_layer" * (len(tensor.parts) > 1 and module in both)
            for letter, matrix in zip("AB", self._matrices(tensor, whole), strict=True):
                yield f"{PREFIX}{self._named(module)}.lora_{letter}.weight", matrix
        for table, rows in self._tables.items():  # Despite their name, the deltas are whole rows.
            frozen, ids = np.asarray(read(table, None)), np.array(self._lora.tokens)
            frozen = frozen[:, ids].T if table == "head" else frozen[ids]
            name = PREFIX + self._named(self._family.names[table]) + ROWS_SUFFIX
            yield name, frozen.astype(np.float32) + np.asarray(read(rows, None))
        if began := self._began_as:
            for module, pair in began.wide.items():
                for entry in pair[:2]:
                    ending = entry.name.removeprefix(PREFIX + pair.module)
                    yield PREFIX + self._named(module) + ending, entry.read()
            for name, entry in began.files.replaced.items():
                inner = ".base_layer" * (".base_layer." in entry.name)
                module, _, kind = self._named(name).rpartition(".")
                yield f"{PREFIX}{module}{inner}.{kind}", entry.read()

    def config(self) -> dict[str, Any]:
        """Return the adapter's config. A base from the Hub is named with its commit."""
        own = self._lora.identity()["lora"]
        name, revision = self._base.record.get("pretrained"), None
        name = self._began_as.files.base.lasting_name if self._began_as else name
        if not name:
            warn(
                f"the base, {self._base}, is no Hugging Face model, so the adapter names none. "
                "Without --adapter, the export holds both."
            )
        elif not name.startswith("/"):
            name, _, revision = name.partition("@")
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision or None,
            "r": own["rank"],
            "lora_alpha": int(own["alpha"]) if own["alpha"] % 1 == 0 else own["alpha"],
            "lora_dropout": 0.0,
            "bias": "none",
            **self._targets(own["rank"], own["alpha"]),
            "inference_mode": True,
        }
        return self._token_settings() | config | self._kept_settings(config)

    def _targets(self, rank: int, alpha: float) -> dict[str, Any]:
        """Name what is adapted: by whole paths, if a last name may also be another module's."""
        whole = self._nested or any(x.experts for x in self._adapted)
        paths = [self._named(x.module) for x in self._adapted if not x.experts]
        modules = paths if whole else list(dict.fromkeys(x.rpartition(".")[2] for x in paths))
        counts = {x.module.rpartition(".")[2]: len(self._parts_in(x)) for x in self._adapted}
        found = {
            "target_parameters": [self._named(x.name) for x in self._adapted if x.experts],
            "rank_pattern": {name: n * rank for name, n in counts.items() if n > 1},
            "alpha_pattern": {name: n * alpha for name, n in counts.items() if n > 1},
        }
        return {"target_modules": modules} | {key: x for key, x in found.items() if x}

    def _token_settings(self) -> dict[str, Any]:
        tokens = list(self._lora.tokens or ())
        rows = {self._family.names[x].rpartition(".")[2]: tokens for x in self._tables}
        if rows:
            warn(
                f"the adapter holds the rows of {len(tokens):,} tokens. Load it with "
                "AutoPeftModelForCausalLM, and give generate its GenerationConfig. To serve it, "
                "export it without --adapter."
            )
        return {"trainable_token_indices": rows} if rows else {}

    def _kept_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Describe what the run has kept, untrained, of the PEFT adapter that it began as."""
        if not (began := self._began_as):
            return {}
        theirs, tables = began.files.config, {self._family.names[x] for x in self._tables}
        if tables & {*began.wide, *(x.removesuffix(".weight") for x in began.files.replaced)}:
            raise UsageError(
                f"this run trained rows of a table that {began.files.label} changes too, which "
                "PEFT cannot hold together. Export it without --adapter."
            )
        found = {key: theirs[key] for key in ("bias", "modules_to_save") if theirs.get(key)}
        for module, pair in began.wide.items():
            name, rank = self._named(module), pair.a.shape[0]
            bare = any(
                f"{pair.module}.weight".endswith(x) for x in theirs.get("target_parameters") or ()
            )
            key, name = (
                ("target_parameters", f"{name}.weight") if bare else ("target_modules", name)
            )
            config.setdefault(key, []).append(name)
            config.setdefault("rank_pattern", {})[re.escape(name)] = rank
            config.setdefault("alpha_pattern", {})[re.escape(name)] = (
                began.files.scale(pair.module, rank) * rank
            )
        return found

    def _parts_in(self, tensor: HubTensor) -> list[str]:
        return [part.name for part in tensor.parts if part.name + DOWN in self._parts]

    def _matrices(self, tensor: HubTensor, read: Read) -> tuple[np.ndarray, np.ndarray]:
        """Return A and B. Several experts lie by expert in A's rows, and by rank in B's columns."""
        names, rank, (rows, inputs) = self._parts_in(tensor), self._lora.rank or 0, tensor.matrix
        experts = tensor.experts[0] if tensor.experts else 1
        a = np.zeros((experts, len(names), rank, inputs), np.float32)
        b = np.zeros((rows, len(names), rank, experts), np.float32)
        for at, name in enumerate(names):
            down, up = (read(name + end, tensor.layer) for end in (DOWN, UP))
            down, up = (x if tensor.expert is None else x[tensor.expert] for x in (down, up))
            a[:, at] = down.reshape(experts, inputs, rank).swapaxes(1, 2)
            b[tensor.rows[name], at] = up.reshape(experts, rank, -1).T
        return a.reshape(-1, inputs), b.reshape(rows, -1)

    def _named(self, plain: str) -> str:
        """Return a module's path in the model that `transformers` builds."""
        return re.sub(r"^model\.", "model.language_model.", plain) if self._nested else plain
