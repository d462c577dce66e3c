"""XLA's options, in one place. They go to each compile: a stray flag in XLA_FLAGS aborts."""

from typing import Literal

_OPTIONS: dict[str, dict[str, bool | int | str]] = {
    "gpu": {
        # Triton's FP8 fusions may multiply in float16 and say nothing; cuBLASLt's calls are FP8.
        "xla_gpu_enable_triton_gemm": False,
        # Starts each collective early, and puts compute between its start and its end.
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # The default, whatever XLA_FLAGS says: a GEMM's scales stay in float32 only with it.
        "xla_allow_excess_precision": True,
    },
    "cpu": {
        # This pass drops optimization barriers before fusion, which is what ours are there to stop.
        "xla_disable_hlo_passes": "cse_barrier_expander",
        # Virtual devices share a few cores, so one may wait long for the others. By default XLA
        # takes 40 seconds for a deadlock, and aborts.
        "xla_cpu_collective_call_warn_stuck_seconds": 600,
        "xla_cpu_collective_call_terminate_timeout_seconds": 3600,
    },
}


Kind = Literal["unrolled", "experts", "local", "checksums"]

JOINED_GATHER_BYTES = 2**28

_BY_LAYER: dict[str, bool | int | str] = {
    # Short gathers of weights join a long one. One by one, the scheduler leaves many with nothing
    # beside them, or behind a long sum.
    "xla_gpu_all_gather_combine_threshold_bytes": JOINED_GATHER_BYTES,
    # Each weight's gradient is summed beside the next one's GEMM. This counts a shard's bytes,
    # so on a large mesh the default would join them into a few sums, after the last GEMM.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**16,
}

_BY_KIND: dict[tuple[str, Kind | None], dict[str, bool | int | str]] = {
    ("gpu", "unrolled"): _BY_LAYER,
    # With one collective in flight, each short one would end the overlap of a long one. Among
    # unrolled layers this option does harm: it heaps the gradients' sums up at the end.
    ("gpu", "experts"): _BY_LAYER | {"xla_gpu_experimental_parallel_collective_overlap_limit": 8},
    # A program that each process compiles by itself, and in its own time.
    ("gpu", "local"): {"xla_gpu_shard_autotuning": False},
    # A sum as a tree rounds less, which integers do not need, and writes out all its terms first.
    ("cpu", "checksums"): {"xla_disable_hlo_passes": "tree_reduction_rewriter"},
}


# XLA skips a rounding to bfloat16 wherever it fuses both sides, and so elsewhere in each program.
_STRICT: dict[str, dict[str, bool | int | str]] = {"cpu": {"xla_allow_excess_precision": False}}


def compiler_options(
    platform: str, kind: Kind | None = None, *, strict: bool = False
) -> dict[str, bool | int | str]:
    own = _BY_KIND.get((platform, kind), {}) | (_STRICT.get(platform, {}) if strict else {})
    return _OPTIONS.get(platform, {}) | own
