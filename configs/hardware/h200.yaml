# Figures from XLA's GPU target specs.
name: NVIDIA H200
compute_capability: "9.0"
memory_bytes: 151397597184
memory_bytes_per_second: 4800000000000
l2_cache_bytes: 52428800
cores: 132
fpus_per_core: 128
clock_ghz: 1.98
threads_per_core: 2048
shared_memory_per_core_bytes: 233472
bf16_tflops: 989  # the vendor's dense peak
