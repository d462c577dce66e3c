# The SXM card; it has no FP8 units. Figures from XLA's GPU target specs.
name: NVIDIA A100-SXM4-80GB
compute_capability: "8.0"
memory_bytes: 85100068864
memory_bytes_per_second: 2039040000000
l2_cache_bytes: 41943040
cores: 108
fpus_per_core: 64
clock_ghz: 1.41
threads_per_core: 2048
shared_memory_per_core_bytes: 167936
bf16_tflops: 312  # the vendor's dense peak
