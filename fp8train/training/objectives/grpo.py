"""Group relative policy optimization (Shao et al., 2024), as TRL defines it.

A row is one prompt and one sampled answer. Each batch is sampled from the weights that it updates,
so the policy's ratio is 1, and the surrogate's clip never binds.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fp8train.config.objectives import GRPOConfig
from fp8train.config.schema import Config
from fp8train.data.examples import task
from fp8train.data.examples.mixed import Examples
from fp8train.data.examples.prompts import PromptReader
from fp8train.data.examples.reading import ExampleReader, Source
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError
from fp8train.runs.extension import ROPE_KEYS
from fp8train.training import fitting
from fp8train.training.examples import OnExamples
from fp8train.training.objectives import register_objective
from fp8train.training.rewards import Rewards

_USUAL_ANSWER = _USUAL_PROMPT = 256  # tokens


class GRPO(OnExamples):
    """Raises each answer's log-probability by its advantage over the others of its prompt."""

    settings: GRPOConfig
    compares_passes, watched = True, "sampler_kl"

    def batch(self, rows: np.ndarray) -> Any:
        """Beside the rows: their advantages, and each target's nats under the sampler.

        With a KL term also those under the reference, and with experts the sampler's choices.
        """
        model, targets = self._model, (len(rows), self.config.seq_len)
        batch = {"rows": rows, "advantages": np.zeros(len(rows), np.float32)}
        for name in ("sampled", "reference")[: 1 + bool(self.settings.beta)]:
            batch[name] = np.zeros(targets, np.float32)
        if model.experts and model.experts_per_token:
            chosen = (*targets, model.layers, model.experts_per_token)
            batch["experts"] = np.full(chosen, -1, np.int16)
        return batch

    def scored_share(self, batch: Any) -> Any:
        return super().scored_share(batch["rows"])

    def loss(self, model: Any, batch: Any, share: Any) -> Any:
        import jax
        import jax.numpy as jnp

        from fp8train.models.loss import tempered

        prediction, settings = model(batch["rows"], batch.get("experts")), self.settings
        inputs = {name: batch[name] for name in batch.keys() & {"sampled", "reference"}}
        inputs["advantages"] = jnp.broadcast_to(
            batch["advantages"][:, None], inputs["sampled"].shape
        )
        inputs |= {"targets": prediction.targets, "scored": prediction.scored}

        def token_loss(logits: Any, log_sums: Any, own: Any) -> dict[str, Any]:
            nats = tempered(settings.temperature)(logits, log_sums, own["targets"])["loss"]
            nats = jnp.where(own["scored"], nats, 0)
            ratio = jnp.exp(jax.lax.stop_gradient(nats) - nats)
            mismatch = own["sampled"] - jax.lax.stop_gradient(nats)
            weight = jnp.minimum(jnp.exp(mismatch), settings.weight_cap)
            terms = {"loss": -own["advantages"] * weight * ratio, "sampler_kl": mismatch**2 / 2}
            if settings.beta:
                gap = nats - own["reference"]
                terms["kl"] = ratio * (jnp.expm1(gap) - gap)
                terms["loss"] += settings.beta * terms["kl"]
            return terms

        return prediction.mean(share, token_loss, inputs)

    def second_model(self) -> str | None:
        """The reference of a KL term. A run that has a frozen base takes that."""
        return self.first_model() if self.settings.beta and not self.config.lora.rank else None

    @functools.cached_property
    def second_base(self) -> Any:
        """The first weights under this run's RoPE, so that the KL term starts at 0."""
        from fp8train.runs.base import Base

        if base := (name := self.second_model()) and Base.named(name):
            base.model = replace(base.model, **{x: getattr(self._model, x) for x in ROPE_KEYS})
        return base

    @functools.cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.settings)

    @property
    def max_tokens(self) -> int:
        return self.settings.max_tokens or _USUAL_ANSWER

    @property
    def driver(self) -> Any:
        from fp8train.training.drivers.reinforcement import Reinforcement

        return Reinforcement

    def sampler(self, program: Any) -> Any:
        from fp8train.training.drivers.sampler import Sampler

        return Sampler(program, self.settings, self.max_tokens)

    def assumed(self, mesh: Any) -> Config:
        length = self.max_tokens + _USUAL_PROMPT
        return self._checked(fitting.in_groups(self.config, mesh, self.settings.group, length))

    def summary(self) -> str:
        own = self.settings
        answers = f"{own.group} answers of up to {self.max_tokens:,} tokens for each prompt"
        return f"grpo: {answers}, rewarded by {', '.join(own.rewards)}"

    def reader(self, tokenizer: Tokenizer, vocabulary: int | None) -> ExampleReader:
        reader = PromptReader(self.config.data, tokenizer, vocabulary)
        reader.required = self.rewards.required_fields()
        return reader

    def arrange(
        self, reader: ExampleReader, sources: dict[str, Source], lengths: list[int], mesh: Any
    ) -> tuple[Examples, Config]:
        config, group = self.config, self.settings.group
        own_data = config.data.path or config.data.sources
        most = self.max_tokens if own_data or self.settings.max_tokens else task.ANSWER_TOKENS
        config = config.having({"objective.max_tokens": most})
        config = GRPO(config)._checked(
            fitting.in_groups(config, mesh, group, max(lengths) + most - 1)
        )
        longest = config.seq_len + 1 - most
        data = Examples(
            reader, sources, config.seq_len, config.seed, longest=longest, repeats=group
        )
        return data, config

    def _checked(self, config: Config) -> Config:
        """Return this objective's config with its sizes fitted, unless those cannot work."""
        group, rope = self.settings.group, self._model.rope_scaling
        if config.batch_size % group:
            raise UsageError(
                f"batch_size={config.batch_size} counts samples, and does not split into groups of "
                f"objective.group={group}. Use a multiple of {group}."
            )
        if self.max_tokens > config.seq_len:
            raise UsageError(
                f"seq_len={config.seq_len} holds a prompt and its answer, and so has no room for "
                f"objective.max_tokens={self.max_tokens}. Lower that, or pass seq_len=auto."
            )
        if rope and rope.long_factor and config.seq_len >= (rope.original_context or 0):
            raise UsageError(
                f"at {rope.original_context:,} tokens this model turns all of a text otherwise, so "
                "the trainer would not see what the sampler saw. Keep seq_len below that."
            )
        if self.settings.beta and not (config.lora.rank or self.first_model()):
            raise UsageError(
                "objective.beta keeps the model near its first weights, and those are random. Drop "
                "it, or set model.pretrained or init_from."
            )
        return config


register_objective("grpo", GRPO, GRPOConfig)
