# Nominal figures, not read from a card.
name: NVIDIA L4
compute_capability: "8.9"
memory_bytes: 24000000000
memory_bytes_per_second: 300000000000
l2_cache_bytes: 50331648
cores: 58
fpus_per_core: 128
clock_ghz: 2.04
threads_per_core: 1536
shared_memory_per_core_bytes: 102400
bf16_tflops: 121  # the vendor's dense peak
