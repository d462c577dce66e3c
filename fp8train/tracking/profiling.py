"""`profile=true`: a trace of a few steps, for TensorBoard's profile plugin or for Perfetto."""

from pathlib import Path

import jax

from fp8train.errors import warn

_WARM_UP_STEPS, _TRACED_STEPS = 2, 3


class Profiler:
    """Records a JAX profiler trace of a few steps of a run."""

    def __init__(self, folder: Path, start: int, steps: int) -> None:
        """Trace early steps after `start`, once they have warmed up, but none after `steps`."""
        self._folder = folder
        self._last = min(start + _WARM_UP_STEPS + _TRACED_STEPS, steps)
        self._first = max(self._last - _TRACED_STEPS, start) + 1
        self._tracing = False

    def before(self, step: int) -> None:
        if self._first == step <= self._last:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Python's own calls would bury the devices' work.
            jax.profiler.start_trace(
                self._folder, create_perfetto_trace=True, profiler_options=options
            )
            self._tracing = True

    def completed(self, step: int) -> None:
        if step == self._last:
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            warn(f"the trace from step {self._first} on is in {self._folder}/plugins/profile.")
