"""XLA's options, in one place. They go to each compile: a stray flag in XLA_FLAGS aborts."""

_OPTIONS: dict[str, dict[str, bool | int]] = {
    # Triton's FP8 fusions may multiply in float16 and say nothing; cuBLASLt's calls are FP8.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
    # Virtual devices share a few cores, so one may wait long for the others. By default XLA
    # takes 40 seconds for a deadlock, and aborts.
    "cpu": {
        "xla_cpu_collective_call_warn_stuck_seconds": 600,
        "xla_cpu_collective_call_terminate_timeout_seconds": 3600,
    },
}


def compiler_options(platform: str) -> dict[str, bool | int]:
    return dict(_OPTIONS.get(platform, {}))
