# Figures from XLA's GPU target specs.
name: NVIDIA B200
compute_capability: "10.0"
memory_bytes: 191502876672
memory_bytes_per_second: 7672320000000
l2_cache_bytes: 132644864
cores: 148
fpus_per_core: 128
clock_ghz: 1.965
threads_per_core: 2048
shared_memory_per_core_bytes: 233472
bf16_tflops: 2250  # the vendor's dense peak
