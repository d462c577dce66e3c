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

# Dense peaks and links, from the vendor. A link's rate is that of one GPU, one way.
bf16_tflops: 312
fp8_tflops: null
gpus_per_node: 8
link_bytes_per_second: 300.0e+9  # NVLink
network_bytes_per_second: 25.0e+9  # assumes a 200 Gb/s adapter for each GPU
host_bytes_per_second: 32.0e+9  # PCIe 4.0 x16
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
