"""GRPO's driver: samples answers, rewards them, and makes a batch of them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.data import flags
from fp8train.data.dataset import validation
from fp8train.data.examples.mixed import Examples
from fp8train.data.examples.reading import Example
from fp8train.data.readers.fields import as_text
from fp8train.decoding.rollout import Sample
from fp8train.errors import UsageError, warn
from fp8train.models.loss import tempered
from fp8train.models.stored import Arrays
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.placement import put
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.state import TrainState
from fp8train.tracking.console import say
from fp8train.training.drivers.driver import Driver
from fp8train.training.objectives.grpo import GRPO
from fp8train.training.rewards import Answer, Marks
from fp8train.training.step import Batch, Program

_KEPT_PROMPTS = 2  # of a logged step, each with its best and its worst answer
_EVALUATION = 0  # stands for the step, so that each evaluation has the same random numbers
_IDLE_STEPS = 10


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Return each reward's distance from its group's mean, in deviations. NaN stands for none.

    >>> advantages(np.array([[0, 1, np.nan], [0.1, 0.1, 0.1]])).round(3).tolist()
    [[-0.707, 0.707, 0.0], [0.0, 0.0, 0.0]]
    """
    found = np.zeros_like(rewards)
    for line, group in zip(found, rewards, strict=True):
        if len(set(given := group[~np.isnan(group)])) > 1:
            line[:] = np.nan_to_num((group - given.mean()) / (given.std(ddof=1) + 1e-4))
    return found


class Reinforcement(Driver):
    """Every process takes part in the sampling, and sees all samples. Process 0 rewards them."""

    data: Examples

    def __init__(self, program: Program, data: Examples, run: Path) -> None:
        super().__init__(program, data, run)
        objective = program.objective
        assert isinstance(objective, GRPO)
        self._objective, self.group = objective, objective.settings.group
        self._own = list(range(0, program.config.batch_size, self.group))
        self._sampler, self._stops = (
            objective.sampler(program),
            objective.text_format(data).stop_ids(),
        )
        sharding = program.batch_shape["sampled"].sharding
        self._reference = program.jit(self._reference_nats, out_shardings=sharding)
        self._idle = 0  # steps in a row in which no group's rewards have differed

    def begin(self, state: TrainState, progress: Progress, *, seeded: bool) -> None:
        if (reward := self.evaluate(state).get("val_reward")) is not None:
            say(f"before training: val_reward {reward:.4f}")

    def place(self, rows: np.ndarray) -> list[Example]:
        return [self.data.rows[number][0] for number in rows]

    def batch(self, step: int, state: TrainState, fetched: list[Example]) -> Batch:
        samples, answers, marks = self._rewarded(state, fetched, self.group, step)
        rewards = np.array(marks.totals, float).reshape(-1, self.group)
        gains, shape = advantages(rewards), (len(samples), self._objective.row_length)
        batch = self._objective.batch(np.full(shape, flags.PADDING, np.int32))
        batch["advantages"][:] = gains.ravel()
        for row, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
            entries = np.concatenate([answer.example.entries, sample.tokens])
            end = len(entries) - 1
            batch["rows"][row, : end + 1] = entries
            batch["sampled"][row, end - len(sample.nats) : end] = sample.nats
            if sample.experts is not None:
                batch["experts"][row, :end] = sample.experts
        self._note(samples, answers, marks, int((~gains.any(1)).sum()))
        shapes = self.program.batch_shape
        batch = {n: put(x.reshape(shapes[n].shape), shapes[n].sharding) for n, x in batch.items()}
        if "reference" in batch:
            batch["reference"] = self._reference(state.model_arrays, state.scales, batch["rows"])
        return batch

    def calibrated(
        self, step: int, state: TrainState, fetched: list[Example], batch: Batch
    ) -> tuple[TrainState, Batch]:
        """Keep the scales with which the batch was sampled. If it had none, sample it again."""
        before = {name: x for name, x in state.scales.items() if name.endswith(".scale")}
        state = super().calibrated(step, state, fetched, batch)[0]
        if not any(x.any() for x in jax.device_get(before).values()):
            return state, self.batch(step, state, fetched)
        # Only gradients' scales were missing: until some rewards differ, there is no gradient.
        kept = {name: jnp.where(x > 0, x, state.scales[name]) for name, x in before.items()}
        return state._replace(scales=state.scales | kept), batch

    def evaluate(self, state: TrainState) -> dict[str, float]:
        """Reward one sample of each held-out prompt. The loss is the negative of their mean."""
        config, scores = self.program.config, {}
        for label, held_out in self.data.held_out.items():
            examples = [x for (x,) in held_out.sample(config.eval.max_tokens, config.seq_len)]
            totals = self._rewarded(state, examples, 1, _EVALUATION)[2].totals if examples else []
            if not math.isnan(reward := _mean(totals)):
                scores[label] = {"loss": 0 - reward, "reward": reward}
        return validation(self.data.held_out, scores)

    def _rewarded(
        self, state: TrainState, examples: Sequence[Example], count: int, step: int
    ) -> tuple[list[Sample], list[Answer], Marks]:
        prompts = [(x.entries & flags.ID).tolist() for x in examples]
        samples = self._sampler(state, prompts, count, step, self._stops)
        ids = [x.tokens.tolist() for x in samples]
        answers = [Answer(examples[n // count], self._text(own), own) for n, own in enumerate(ids)]
        now, failed = step or int(state.counters.step) + 1, []

        def mark() -> Marks | str:
            try:
                return self._objective.rewards(answers, now, self.program.config.steps or 0)
            except UsageError as error:  # All processes raise it, so that they can still save.
                failed.append(error)
                return str(error)

        if isinstance(marks := current_group().decide(mark), str):
            raise failed[0] if failed else UsageError(marks)
        return samples, answers, Marks(*marks)

    def _text(self, ids: list[int]) -> str:
        return self.data.tokenizer.decode([token for token in ids if token not in self._stops])

    def _note(self, samples: list[Sample], answers: list[Answer], marks: Marks, equal: int) -> None:
        """Keep the batch's figures, and some of its answers."""
        self.figures = marks.figures | {
            "reward": _mean(marks.totals),
            "answer_tokens": _mean([len(x.tokens) for x in samples]),
            "cut_answers": _mean([x.tokens[-1] not in self._stops for x in samples]),
            "equal_groups": equal,
        }
        self.answers = []
        for start in self._own[:_KEPT_PROMPTS]:
            ranked = sorted(range(start, start + self.group), key=lambda n: marks.totals[n] or 0)
            for index in (ranked[-1], ranked[0]):
                (example, text, _), reward = answers[index], marks.totals[index]
                extras = {key: x[index] for key, x in marks.extras.items() if index < len(x)}
                kept = {"prompt": _shown(example.prompt), "text": text, "reward": reward}
                self.answers.append(kept | ({"extras": extras} if extras else {}))
        self._idle = self._idle + 1 if equal == len(self._own) else 0
        if self._idle == _IDLE_STEPS:
            warn(
                f"for {_IDLE_STEPS} steps, all answers to a prompt have had the same reward, so "
                "nothing is learned. samples.jsonl shows some: the task may be too hard or too "
                "easy, or objective.max_tokens too low.",
                once=True,
            )

    def _reference_nats(self, arrays: Arrays, scales: Arrays, rows: jax.Array) -> jax.Array:
        """Score the rows by the second model, or else by the base without its adapters."""
        program, token_loss = self.program, tempered(self._objective.settings.temperature)
        zeros = {name: jnp.zeros_like(arrays[name]) for name in program.skeleton.parameters}

        def one(own: jax.Array) -> Any:
            second = self._objective.second(program.backend, arrays)
            return (second or program.skeleton.assemble(arrays | zeros, scales))(own).losses(
                token_loss
            )

        return jax.lax.map(one, rows)


def _mean(values: Sequence[Any]) -> float:
    given = [float(x) for x in values if x is not None]
    return sum(given) / len(given) if given else math.nan


def _shown(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{x['role']}: {as_text(x['content'])}" for x in prompt)
