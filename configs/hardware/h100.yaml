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

# Dense peaks and links, from the vendor. A link's rate is that of one GPU, one way.
bf16_tflops: 989
fp8_tflops: 1979
gpus_per_node: 8
link_bytes_per_second: 450.0e+9  # NVLink
network_bytes_per_second: 50.0e+9  # assumes a 400 Gb/s adapter for each GPU
host_bytes_per_second: 64.0e+9  # PCIe 5.0 x16
# One step of a ring, in NCCL's tuning model (src/graph/tuning.cc, protocol LL128).
link_hop_seconds: 1.9e-6
network_hop_seconds: 4.0e-6

# The H200's: nothing was measured on this card. `plan --bench` replaces them.
efficiency:
  bf16: 0.61
  fp8: 0.68
  attention: 0.47
  memory: 0.89
  link: 0.82
  network: 0.92
