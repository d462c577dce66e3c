"""The config's sections. `configs/` holds their defaults, and `docs/configuration.md` their use."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from fp8train.config import limits
from fp8train.config.data import DataConfig
from fp8train.config.hardware import Hardware
from fp8train.config.keys import BY_EFFECT, FITTED, HARMLESS, OPTIONAL, Formerly, HarmlessUnless
from fp8train.config.limits import BatchSize, Length, Microbatches, TokenCount
from fp8train.config.lora import LoraConfig
from fp8train.config.mesh import MeshShape, Rules
from fp8train.config.model import MLPConfig, ModelConfig
from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.parse import Count, CountOrZero, NonNegative, Positive, Share, between
from fp8train.errors import UsageError
from fp8train.files import refuse_url
from fp8train.stores.urls import check_place, check_url

KernelChoice = Literal["auto", "pallas", "xla"]

AUTO = "auto"
"""The value that asks for one to be worked out. Among the blanks, it says that a size is."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The config's `optimizer` section. A plugin's optimizer may extend it with keys of its own."""

    variants: ClassVar[dict[str, type]] = {}  # what `parse` builds, by the section's "name"

    lr: Positive
    name: str = "adamw"
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    min_lr: NonNegative | None = None
    warmup_steps: CountOrZero | None = None
    decay_steps: Count | None = None
    weight_decay: NonNegative = 0.1
    b1: Share = 0.9
    b2: Share = 0.95
    eps: Positive = 1e-8
    clip_norm: Positive | None = 1.0
    offload: Annotated[bool, HARMLESS, OPTIONAL] = False
    compact: Annotated[bool, OPTIONAL] = False

    def __post_init__(self) -> None:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise UsageError(
                f"optimizer.min_lr={self.min_lr} is above optimizer.lr={self.lr}, "
                "so the rate would rise as it decays. Lower min_lr."
            )

    def notices(self, steps: int) -> Iterator[str]:
        """Yield a notice for each setting that would not do what it seems to, over `steps`."""
        for key in ("min_lr", "decay_steps"):
            if self.schedule == "constant" and getattr(self, key) is not None:
                yield f"optimizer.{key} has no effect with optimizer.schedule=constant."
        if self.offload and self.name == "sgd":
            yield "optimizer.offload has no effect with SGD, which keeps no state."
        if (self.warmup_steps or 0) > steps:
            yield f"optimizer.warmup_steps={self.warmup_steps} outlasts the run's {steps} steps."

    def resolved(self, steps: int) -> "OptimizerConfig":
        """Fit the schedule's phases to a run of `steps`."""
        warmup = min(steps // 20, 2000) if self.warmup_steps is None else self.warmup_steps
        if self.schedule == "constant":
            return replace(self, warmup_steps=warmup)
        decay = steps - warmup if self.schedule == "cosine" else steps // 5
        return replace(
            self,
            min_lr=self.lr / 10 if self.min_lr is None else self.min_lr,
            warmup_steps=warmup,
            decay_steps=self.decay_steps or max(decay, 1),
        )


@dataclass(frozen=True)
class MuonConfig(OptimizerConfig):
    """Muon's section. `b1`, `b2` and `eps` are for the weights that AdamW trains beside it."""

    momentum: Share = 0.95
    iterations: Annotated[int, between(1, 32)] = 5
    update_rms: Positive = 0.2  # of a matrix's update, over the rate. AdamW's is about that.


OptimizerConfig.variants["muon"] = MuonConfig  # Its own module would load JAX to say so.


@dataclass(frozen=True)
class LogConfig:
    every: Count | None = None


@dataclass(frozen=True)
class EvalConfig:
    every: Annotated[Count | None, FITTED, HarmlessUnless(lambda x: x.get("eval.patience"))] = None
    max_tokens: Count | None = None
    prompt: Annotated[str | None, HARMLESS] = None
    sample_tokens: Annotated[Length, HARMLESS] = 64
    patience: Count | None = None  # evaluations with no new best that end the run


@dataclass(frozen=True)
class CheckpointConfig:
    every: Count | None = None
    keep: Count = 3
    keep_every: Count | None = None
    best: bool = True  # whether the one with the lowest validation loss is saved and kept
    mirror: str | None = None  # the URL of the run's copy in an object store


@dataclass(frozen=True)
class Timeouts:
    """Time limits, in seconds. `docs/launching.md` says what each one covers."""

    arrival: Positive = 60.0
    peer: Positive = 60.0
    kernel: Positive = 120.0
    compile: Positive = 1800.0
    step: Positive = 600.0
    other: Positive = 3600.0
    mirror: Positive = 120.0


@dataclass(frozen=True)
class GuardConfig:
    action: Annotated[Literal["auto", "off", "warn", "stop", "recover"], Formerly("warn")] = "auto"
    overflow: Share = 0.01
    underflow: Share = 0.2
    patience: Count = 10
    retries: CountOrZero = 3


@dataclass(frozen=True)
class DiagnosticsConfig:
    every: CountOrZero | None = None


def _balances(flat: Mapping[str, Any]) -> bool:
    """Whether experts have a balancing loss, which is taken over each microbatch."""
    return bool(flat.get("model.experts")) and flat.get("model.balance_loss") != 0


@dataclass(frozen=True)
class Config:
    """A whole run's settings."""

    model: ModelConfig | MLPConfig
    precision: dict[str, Any]  # The recipe that it names checks the other keys.
    rules: Annotated[Rules, HARMLESS]
    data: DataConfig
    optimizer: OptimizerConfig
    hardware: Annotated[Hardware, HARMLESS]
    batch_size: Annotated[BatchSize, FITTED]
    seq_len: Annotated[Length, FITTED]
    mesh: Annotated[str | None, HARMLESS] = None
    kernels: Annotated[KernelChoice, HARMLESS] = "auto"
    unroll: Annotated[bool | None, HARMLESS] = None
    profile: Annotated[bool, HARMLESS] = False
    compile_cache: Annotated[bool, HARMLESS] = True
    steps: Annotated[Count | None, BY_EFFECT] = None
    epochs: Annotated[Positive | None, BY_EFFECT] = None
    accumulate: Annotated[Microbatches, FITTED, HarmlessUnless(_balances)] = 1
    seed: CountOrZero = 0
    run_dir: Annotated[str | None, HARMLESS] = None
    init_from: Annotated[str | None, BY_EFFECT] = None
    max_skipped_steps: Annotated[Count | None, HARMLESS] = None
    log: Annotated[LogConfig, HARMLESS] = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, HARMLESS] = CheckpointConfig()
    guard: Annotated[GuardConfig, BY_EFFECT] = GuardConfig()
    diagnostics: Annotated[DiagnosticsConfig, HARMLESS] = DiagnosticsConfig()
    timeout: Annotated[Timeouts, HARMLESS] = Timeouts()
    tokens: Annotated[TokenCount | None, BY_EFFECT] = None
    branch_from: Annotated[str | None, BY_EFFECT] = None
    plugins: Annotated[tuple[str, ...], HARMLESS] = ()
    trackers: Annotated[tuple[str, ...], HARMLESS] = ()
    lora: LoraConfig = LoraConfig()  # noqa: RUF009 (it is frozen)
    objective: ObjectiveConfig = ObjectiveConfig()  # noqa: RUF009
    # The keys that the command left open. What they hold gives way to the data, or to a begun run.
    blanks: Annotated[tuple[str, ...], HARMLESS] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not (self.steps or self.epochs or self.tokens):
            raise UsageError(
                "steps, epochs and tokens are all null: the run has no length. Set one."
            )
        if self.epochs and self.tokens:
            raise UsageError("epochs and tokens both set the run's length. Set one to null.")
        each, fix = self.batch_size * self.seq_len, "Lower batch_size or seq_len."
        limits.refuse_above(limits.STEP_TOKENS, each, "a step has {} tokens", fix)
        fix = "Lower tokens, or raise batch_size."
        limits.refuse_above(limits.STEPS, (self.tokens or 0) // each, "tokens makes {} steps", fix)
        for key in ("init_from", "branch_from"):
            check_place(key, getattr(self, key))
        if self.checkpoint.mirror is not None:
            check_url("checkpoint.mirror", self.checkpoint.mirror)
        refuse_url("run_dir", self.run_dir)
        refuse_url("data.cache_dir", self.data.cache_dir)
        if self.init_from and self.branch_from:
            raise UsageError(
                "init_from and branch_from both say where the run starts. Keep init_from for the "
                "weights alone, or branch_from for the whole state."
            )
        if self.batch_size % self.accumulate:
            raise UsageError(
                f"batch_size={self.batch_size} does not split into accumulate={self.accumulate} "
                f"microbatches. Use a batch_size that is a multiple of {self.accumulate}."
            )
        if (mesh := self.mesh_shape) and not getattr(self.model, "awaits_sizes", False):
            mesh.check_experts(getattr(self.model, "experts", None))
        if mesh and isinstance(self.model, ModelConfig) and not {AUTO, "seq_len"} <= {*self.blanks}:
            mesh.check_length(self.seq_len)

    @property
    def run_path(self) -> Path | None:
        return Path(self.run_dir).expanduser() if self.run_dir else None

    @property
    def length_key(self) -> str:
        """Which setting gives the run's length."""
        return "tokens" if self.tokens else "epochs" if self.epochs else "steps"

    @property
    def mesh_shape(self) -> MeshShape | None:
        """The sizes of the mesh's axes, or None to take all devices."""
        return None if self.mesh is None else MeshShape.parse(self.mesh)

    def identity(self) -> dict[str, Any]:
        """The settings that a checkpoint's weights must match."""
        return {"model": self.model.identity()} | self.lora.identity()

    def parameter_bytes(self, each: int, moments: int, fp8: bool, host: bool) -> tuple[int, int]:
        """The fewest bytes that a parameter takes on the devices, and on a `host` beside them.

        The recipe holds a weight, or one of its `moments`, in `each` bytes, and may be in `fp8`.
        """
        if self.lora.rank:
            return 1 if fp8 or self.lora.base == "fp8" else 2, 0
        if self.optimizer.offload and host:  # A save copies the whole state there too.
            return each, 4 * (1 + 2 * moments)
        return 3 + moments if self.optimizer.compact else each * (1 + moments), 0

    @property
    def adds_rows(self) -> bool:
        """Whether an imported embedding may gain rows for the tokens that it lacks."""
        source = self.model.source if isinstance(self.model, ModelConfig) else None
        return bool(self.lora.rank) or self.data.tokenizer != source

    @property
    def lighter(self) -> list[str]:
        """The overrides with which this model's state would take less memory."""
        if self.lora.rank or not isinstance(self.model, ModelConfig):
            return []
        as_it_comes = not (self.optimizer.compact or self.optimizer.offload)
        return [*["optimizer.compact=true"] * as_it_comes, "lora.rank=16"]

    def in_high_precision(self, dtype: str) -> "Config":
        """Return this config with nothing in FP8, any frozen base included."""
        wide = {"recipe": "wide", "dtype": dtype}
        return replace(self, precision=wide, lora=self.lora.following())

    def having(self, values: Mapping[str, Any]) -> "Config":
        """Copy this config with other `values` under some dotted keys, which stop being blanks."""
        changed: dict[str, Any] = {"blanks": tuple(x for x in self.blanks if x not in values)}
        for key, value in values.items():
            section, _, name = key.partition(".")
            own = changed.get(section, getattr(self, section))
            changed[section] = replace(own, **{name: value}) if name else value
        return replace(self, **changed)

    def resolved(self, *, steps: int, tokenizer_size: int) -> "Config":
        """Fill in every default that follows from the tokenizer or from the run's length."""

        def interval(given: int | None, per_run: int, least: int, most: int) -> int:
            return given or min(max(steps // per_run, least), most)

        diagnose = self.diagnostics.every
        return replace(
            self,
            diagnostics=DiagnosticsConfig(0 if diagnose == 0 else interval(diagnose, 5, 250, 1000)),
            steps=steps,
            blanks=(),
            model=self.model.resolved(tokenizer_size),
            optimizer=self.optimizer.resolved(steps),
            max_skipped_steps=interval(self.max_skipped_steps, 4, 1, 10),
            log=replace(self.log, every=interval(self.log.every, 60, 1, 100)),
            eval=replace(self.eval, every=interval(self.eval.every, 5, 50, 1000)),
            checkpoint=replace(self.checkpoint, every=interval(self.checkpoint.every, 5, 50, 1000)),
        )
