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

# Dense peaks and links, from the vendor. A link's rate is that of one GPU, one way.
bf16_tflops: 121
fp8_tflops: 242
gpus_per_node: 8
link_bytes_per_second: 32.0e+9  # PCIe 4.0 x16
network_bytes_per_second: 1.5e+9  # assumes 100 Gb/s for each node
host_bytes_per_second: 32.0e+9  # PCIe 4.0 x16
# One step of a ring, in NCCL's tuning model (src/graph/tuning.cc, protocol LL128).
link_hop_seconds: 2.5e-6
network_hop_seconds: 4.0e-6

# The H200's: nothing was measured on this card. `plan --bench` replaces them.
efficiency:
  bf16: 0.61
  fp8: 0.68
  attention: 0.47
  memory: 0.89
  link: 0.82
  network: 0.92
