"""`load`, and the `Model` that it returns. Each call checks its input before it loads JAX."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fp8train.api.calls import PathLike, python_call
from fp8train.config.data import DataConfig
from fp8train.config.memory import reserve_memory
from fp8train.config.parse import Count, CountOrZero, NonNegative, Range, convert, parse
from fp8train.config.plugins import load_plugins
from fp8train.data.readers.in_store import StoredFiles
from fp8train.data.readers.locate import find_files, is_hub_name
from fp8train.errors import Failure, UsageError, warn
from fp8train.files import refuse_url
from fp8train.inference.prompts import as_prompts
from fp8train.inference.tasks import Tasks
from fp8train.parallel.signals import in_command
from fp8train.runs.checkpoint.store import find_run
from fp8train.stores.urls import check_place, in_store

if TYPE_CHECKING:
    from fp8train.inference.complete import Job
    from fp8train.inference.runner import Runner
    from fp8train.inference.source import Source

Cache = Literal["bf16", "fp8"]
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_QUANTIZED = ("fp8", "nvfp4")
_Mass = Annotated[float, Range(lambda x: 0 < x <= 1, "above 0, and at most 1")]
_REPORT_SECONDS = 30
_FOR_TASKS = ("include_path", "shots", "limit", "chat")


@python_call()
def load(
    source: PathLike,
    *,
    step: int | str | None = None,
    precision: str | None = None,
    mesh: str | dict[str, int] | None = None,
    base: PathLike | None = None,
    plugins: Sequence[str] = (),
) -> "Model":
    """Open a run, its mirror's URL, a Hugging Face model folder or a Hub name, as a `Model`.

    `step` is a run's checkpoint or "best", and by default its last. `precision` is by default a
    run's own, or else "bf16". `mesh` and `plugins` are as for `train`. `base` is where the frozen
    model under a run's adapters lies, if it has moved.

        model = fp8train.load("runs/mine", step="best", precision="fp32")
    """
    model = Model(source, step, precision, mesh, base, plugins)
    reserve_memory()
    _ = model._runner() if precision or mesh else model._source  # Either refuses what is wrong.
    return model


class Model:
    """A model to generate with, evaluate or export. `load` makes one.

    It reads its weights when it first runs, and keeps them and its compiled programs.
    """

    def __init__(
        self,
        source: PathLike,
        step: int | str | None = None,
        precision: str | None = None,
        mesh: Any = None,
        base: PathLike | None = None,
        plugins: Sequence[str] = (),
    ) -> None:
        if step not in (None, "best") and not str(step).isdecimal():
            raise UsageError(f"--step {step} is no step. Give a whole number, or best.")
        self._name, self._base = _text(source, "SOURCE"), _text(base, "--base") if base else None
        self._step = step if step in (None, "best") else int(str(step))
        self._precision, self._mesh = precision, mesh
        self._kept: Runner | None = None
        load_plugins(convert(tuple[str, ...], plugins, "plugins"))

    def __repr__(self) -> str:
        return f"Model({self._name!r}, step={self._step!r}, precision={self._precision!r})"

    @python_call()
    def generate(
        self,
        prompts: str | Iterable[Any],
        *,
        chat: bool = False,
        system: str | None = None,
        max_tokens: int = 128,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        cache: Cache | None = None,
        slots: int | None = None,
        on_step: "Callable[[Job], object]" = lambda job: None,
    ) -> list[str]:
        """Continue each prompt, or with `chat` answer it, and return a list of the new texts.

        A prompt is a text, a list of messages, a row of a data set, or the `Path` of a file of
        prompts. Decoding is greedy, unless `temperature`, `top_k` or `top_p` is given. The
        keywords are the flags of `fp8train generate`, but for `on_step`: it is called after each
        token, and `job.completions[i].text` is then the text so far.

            model.generate(["Why is the sky blue?"], chat=True, max_tokens=32)
        """
        pieces = as_prompts(prompts, system)
        max_tokens = convert(Count, max_tokens, "--max-tokens")
        temperature = convert(NonNegative | None, temperature, "--temperature")
        top_k = convert(Count | None, top_k, "--top-k")
        top_p = convert(_Mass | None, top_p, "--top-p")
        seed = convert(CountOrZero, seed, "--seed")
        slots = convert(Count | None, slots, "--slots")
        convert(Cache | None, cache, "--cache")
        if (top_k or top_p) and temperature == 0:
            raise UsageError("--top-k and --top-p shape a draw, and --temperature 0 draws nothing.")
        if "" in (stop := [stop] if isinstance(stop, str) else stop or ()):
            raise UsageError("--stop is empty, so it would end every text at once. Give some text.")

        from fp8train.decoding.sampling import Sampling
        from fp8train.inference.complete import Job

        temperature = float(bool(top_k or top_p)) if temperature is None else temperature
        sampling = Sampling(temperature, top_k, top_p or 1.0)
        runner = self._runner()
        job = Job(runner, pieces, max_tokens, sampling, seed, chat, stop, ignore_eos, cache, slots)
        job.run(on_step)
        return [completion.text for completion in job.completions]

    @python_call()
    def evaluate(
        self,
        data: PathLike | None = None,
        *,
        seq_len: int | None = None,
        cache: Cache | None = None,
        tasks: str | Sequence[str] = (),
        **keys: Any,
    ) -> dict[str, Any]:
        """Score all of `data`, and return its "loss", "perplexity" and count of "tokens".

        `data` is as `data.path` for `train`, and further keywords are keys of that section, such
        as `split` or `text_field`. `seq_len` is the tokens in a row. With `cache`, each token is
        scored through a KV cache of that type.

        `tasks` names some of lm-evaluation-harness, whose metrics come under "tasks". They take
        the keywords `include_path`, `shots`, `limit` and `chat`.

            model.evaluate("test.jsonl")["perplexity"]
            model.evaluate(tasks=["arc_easy"])["tasks"]["arc_easy"]["acc"]
        """
        seq_len = convert(Count | None, seq_len, "--seq-len")
        convert(Cache | None, cache, "--cache")
        names = [x.strip() for x in (tasks.split(",") if isinstance(tasks, str) else tasks) if x]
        own = {key: keys.pop(key) for key in _FOR_TASKS if key in keys}
        if data is None and not names:
            raise UsageError("there is nothing to score. Pass --data PATH, or --tasks NAME.")
        of_data = keys | {"cache": cache} if data is None else {}
        for flag, unused in (("--tasks", {} if names else own), ("--data", of_data)):
            for key in (key for key, x in unused.items() if x is not None and x is not False):
                raise UsageError(
                    f"--{key.replace('_', '-')} has no effect without {flag}. Drop it."
                )
        run_tasks = self._tasks(names, seq_len, **own) if names else dict
        return ({} if data is None else self._loss(data, seq_len, cache, keys)) | run_tasks()

    def _tasks(
        self,
        names: list[str],
        seq_len: int | None,
        include_path: PathLike | None = None,
        shots: int | None = None,
        limit: int | None = None,
        chat: bool = False,
    ) -> Callable[[], dict[str, Any]]:
        """Find the tasks, and return the function that runs them."""
        shots, limit = (
            convert(CountOrZero | None, shots, "--shots"),
            convert(Count | None, limit, "--limit"),
        )
        found = Tasks(names, _text(include_path, "--include-path") if include_path else None)

        def run() -> dict[str, Any]:
            from fp8train.inference.harness import HarnessModel

            context = min(seq_len or sys.maxsize, self._source.model.longest)
            return {
                "tasks": found.run(HarnessModel(self._runner(), context, chat), shots, limit, chat)
            }

        return run

    def _loss(
        self, data: PathLike, seq_len: int | None, cache: Cache | None, keys: dict[str, Any]
    ) -> dict[str, Any]:
        if not (path := _text(data, "--data")):
            raise UsageError("--data is empty. Give a file, a folder, a glob or a Hub data set.")
        if not is_hub_name(path):  # A typo need not wait for the model.
            StoredFiles(path) if in_store(path) else find_files(path)

        from fp8train.inference import score

        source = self._source
        if cache and (seq_len or 0) > source.model.longest:
            raise UsageError(
                f"--seq-len {seq_len} is longer than the model's context of "
                f"{source.model.longest:,} tokens, which is all that its cache holds. Lower it."
            )
        config = parse(DataConfig, {"path": path, "pack": source.packed or None} | keys, "data")
        runner, (rows, seq_len) = self._runner(), score.open_rows(source, config, seq_len)
        batches = (
            score.score_through_cache(runner, rows, seq_len, cache)
            if cache
            else score.score_rows(runner, rows, seq_len)
        )
        total, tokens, most, shown = 0.0, 0, rows.count * seq_len, time.monotonic()
        for summed, count in batches:
            total, tokens = total + summed, tokens + count
            if time.monotonic() - shown > _REPORT_SECONDS:
                print(f"scored {tokens:,} tokens of at most {most:,}", file=sys.stderr)
                shown = time.monotonic()
        if not (loss := total / tokens) < math.log(sys.float_info.max):
            raise Failure(f"the loss is {loss}, so it has no perplexity. Check the weights.")
        return {"loss": loss, "perplexity": math.exp(loss), "tokens": tokens}

    @python_call()
    def export(
        self,
        out: PathLike,
        *,
        dtype: str | None = None,
        data: PathLike | None = None,
        max_shift: float | str | None = None,
        adapter: bool = False,
        on_written: Callable[[dict[str, Any]], object] = lambda written: None,
    ) -> dict[str, Any]:
        """Write a folder that `transformers` loads, and return what `export --json` prints.

        `dtype` is "fp32", "bf16", "fp16", "fp8" or "nvfp4", and by default as stored. With
        `adapter`, a run's adapters are written for PEFT, and not merged.

        A quantized export is calibrated and scored on `data`, or else on a run's own. If its loss
        has surely risen by more than `max_shift`, such as 0.02 or "2%", the most harmful sites stay
        wide. By default that is 2% for "fp8", and 5% for "nvfp4". `on_written` gets the description
        once the folder is there, before a run is scored in its own recipe.

            done = model.export("my-model", dtype="nvfp4", data="sample.jsonl", max_shift="3%")
            done["loss"]["shift"], done["wide_sites"]
        """
        refuse_url("--out", out := _text(out, "--out"))
        names: Any = (*DTYPES, *DTYPES.values(), *_QUANTIZED)
        convert(Literal[names] | None, dtype, "--dtype")
        if adapter and dtype in _QUANTIZED:
            raise UsageError(
                f"--adapter writes wide matrices, and --dtype {dtype} a merged model. Drop one."
            )
        if max_shift is not None and dtype not in _QUANTIZED:
            raise UsageError("--max-shift has no effect without --dtype fp8 or nvfp4. Drop it.")
        limit = None if max_shift is None else _share(max_shift)

        from fp8train.inference.export import export
        from fp8train.inference.shift import Shifts

        source, dtype = self._source, dtype and DTYPES.get(dtype, dtype)
        shifts = Shifts(source, None if data is None else _text(data, "--data"), dtype, limit)
        written = export(source, out, dtype, adapter=adapter, choose=shifts.choose)
        on_written(written)
        return shifts.completed(written)

    @functools.cached_property
    def _source(self) -> "Source":
        from fp8train.inference.source import open_source

        name = self._name
        check_place("SOURCE", name)
        if in_store(name):
            run, step = find_run("SOURCE", name)
            name = str(run) if step is None else f"{run}@{step}"
        return open_source(name, self._step, self._base)

    def _runner(self) -> "Runner":
        """Return the model on its mesh. A larger CPU mesh may have replaced JAX's devices since."""
        import jax

        from fp8train.inference.runner import Runner

        if not self._kept or self._kept.layout.mesh.devices.flat[0] not in jax.devices():
            keep = not in_command.get()  # A command makes one call.
            self._kept = Runner(self._source, self._precision, self._mesh, keep=keep)
        return self._kept


def _text(path: PathLike, name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{name} is a {type(path).__name__}. Give a path or a name.")
    return os.fspath(path)


def _share(given: float | str) -> float:
    """Read `--max-shift`, which is a share or a percentage.

    >>> _share("2%"), _share("0.02"), _share(1)
    (0.02, 0.02, 1.0)
    """
    number, percent, rest = str(given).strip().partition("%")
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        share = math.nan
    if rest or not 0 <= share < math.inf:
        raise UsageError(f"--max-shift {given} must be a share of 0 or more, such as 0.02 or 2%.")
    if share > 1 and not percent:
        warn(f"--max-shift {given} means {share:.0%}. For {share:g}%, write the percent sign.")
    return share
