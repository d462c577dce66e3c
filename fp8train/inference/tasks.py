"""Finds tasks of lm-evaluation-harness by name, and runs them. Finding them needs no JAX."""

import contextlib
import math
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.errors import Failure, UsageError, first_line, require_extra, suggest


class Tasks:
    """Some tasks, or groups of them. `include_path` is a folder of the user's own."""

    def __init__(self, names: Sequence[str], include_path: str | None) -> None:
        require_extra("--tasks", "tasks", "lm_eval")
        if include_path and not Path(include_path).is_dir():
            raise UsageError(
                f"--include-path {include_path} is no folder. Name one with YAML tasks."
            )
        from lm_eval.tasks import TaskManager

        self._names = list(names)
        self._manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(names) <= set(self._manager.all_subtasks):  # Listing its own takes seconds.
            self._manager = TaskManager(include_path=include_path)
        for name in (name for name in names if name not in self._manager.all_tasks):
            raise UsageError(
                f"the task {name} is not known. {suggest(name, self._manager.all_tasks, 4)}"
            )

    def run(self, model: Any, shots: int | None, limit: int | None, chat: bool) -> dict[str, Any]:
        """Return each task's metrics. One that would execute what the model writes is refused."""
        from lm_eval import simple_evaluate

        how = {"num_fewshot": shots, "limit": limit, "apply_chat_template": chat}
        states = random.getstate(), np.random.get_state()  # The harness seeds both.
        try:
            with contextlib.redirect_stdout(sys.stderr):
                found = simple_evaluate(
                    model,
                    tasks=self._names,
                    task_manager=self._manager,
                    log_samples=False,
                    torch_random_seed=None,
                    **how,
                )
        except Failure:
            raise
        except Exception as error:  # A task's data, its template and its code raise all kinds.
            if "unsafe" in str(error) or "HF_ALLOW_CODE_EVAL" in str(error):
                raise UsageError(
                    "one of these tasks executes what the model writes, and fp8train never does. "
                    "Export the model, and run that task in a sandbox."
                ) from error
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(
                f"the harness could not run {', '.join(self._names)}: {cause}."
            ) from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return {task: _metrics(own) for task, own in found["results"].items()}


def _metrics(result: dict[str, Any]) -> dict[str, float]:
    """Keep the numbers. The harness names each "METRIC,FILTER", and "none" is no filter."""
    numbers = {
        k: x for k, x in result.items() if "," in k and isinstance(x, int | float | np.number)
    }
    return {k.removesuffix(",none"): float(x) for k, x in numbers.items() if math.isfinite(x)}
