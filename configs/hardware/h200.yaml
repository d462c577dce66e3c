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

# The share of each peak that long kernels sustain. docs/plan.md gives the sources in full.
efficiency:
  bf16: 0.61  # 607 TFLOP/s, in a profile of the step on one H200
  fp8: 0.68  # 1,340 TFLOP/s, likewise
  attention: 0.47  # 467 TFLOP/s, likewise
  memory: 0.89  # 4.27 TB/s, a plain copy on one H200
  link: 0.82  # 370 GB/s, as published for all-reduce on H100s
  network: 0.92  # what NCCL's tuning model assumes of a ring
