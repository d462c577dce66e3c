# The SXM card. Figures from XLA's GPU target specs.
name: NVIDIA H100 80GB HBM3
compute_capability: "9.0"
memory_bytes: 84942979072
memory_bytes_per_second: 3352320000000
l2_cache_bytes: 52428800
cores: 132
fpus_per_core: 128
clock_ghz: 1.98
threads_per_core: 2048
shared_memory_per_core_bytes: 233472
bf16_tflops: 989  # the vendor's dense peak
