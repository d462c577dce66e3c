defaults:
  - _self_
  - model: tiny
  - precision: fp8
  - rules: fsdp_tp
  - data: default
  - optimizer: adamw
  - objective: next_token
  - hardware: h100
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mesh: null  # DATAxMODEL, such as 4x2, or {data: 2, expert: 8}; null puts every device on "data"
kernels: auto  # auto, pallas or xla
unroll: null  # true compiles each layer by itself, false loops over them; null suits the device
profile: false  # true traces a few steps, for TensorBoard and Perfetto
compile_cache: true  # keeps compiled programs in ~/.cache/fp8train
plugins: []  # modules to import, which register objectives, mixers, recipes and more
trackers: []  # such as [wandb, mlflow], beside the console, the metrics file and TensorBoard

steps: 300
epochs: null  # passes over the data, in place of steps
tokens: null  # or a budget, such as 100e9
batch_size: 16  # rows in one optimizer step, over all devices; or auto, to fit the data
seq_len: 128  # or auto
accumulate: 1  # splits the batch into this many microbatches
seed: 0

run_dir: null  # null makes a new folder under runs/; an existing run resumes
init_from: null  # RUN, RUN@STEP or RUN@best: start from that checkpoint's weights
branch_from: null  # likewise: go on from that checkpoint's whole state, as a new run
max_skipped_steps: null  # non-finite steps in a row that end the run

lora:
  rank: null  # trains adapters of this rank, and freezes the model
  alpha: null  # null is twice the rank
  sites: null  # such as [q,v]; null is every projection
  base: null  # how the frozen weights are held: fp8 or bf16; null follows precision
  tokens: null  # ids whose rows also train; null: those in the data that the base never learned
  base_path: null  # where a checkpoint's base lies, if it has moved

# Here null follows the run's length.
log:
  every: null
eval:
  every: null
  max_tokens: 1048576
  prompt: null  # a text to continue, or to answer, at each evaluation
  sample_tokens: 64  # at most so many tokens of it
  patience: null  # ends the run after so many evaluations with no new best
checkpoint:
  every: null
  keep: 3
  keep_every: null  # also keep, for good, the checkpoints at multiples of this step
  best: true  # also save and keep the one with the lowest validation loss
  mirror: null  # such as s3://bucket/run: a copy, from which a fresh machine resumes
diagnostics:
  every: null  # a closer look at each quantized tensor; 0 is never

guard:
  action: auto  # mends what FP8 harms; or off, warn, stop, recover
  overflow: 0.01  # a tensor is in trouble once this share of it overflows,
  underflow: 0.2  # or this share underflows,
  patience: 10  # for this many steps
  retries: 3  # recoveries in one run

# In seconds. When one runs out, every process says why and exits 1. A kernel just gives way.
timeout:
  arrival: 60  # for all processes to start
  peer: 60  # to notice that one is gone
  kernel: 120  # for each stage of a kernel's check
  compile: 1800
  step: 600
  other: 3600  # for one evaluation, or one save
  mirror: 120  # for anything to reach the mirror, once the run has ended

# Hydra composes and sweeps. The run folder is ours, so Hydra makes none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir}}
    subdir: ${hydra.job.num}
  help:
    app_name: fp8train
    header: |
      fp8train train [KEY=VALUE ...] trains a language model, or resumes the run in run_dir.
      Example: fp8train train precision=fp8 mesh=4x2 data.path=corpus.jsonl
    footer: |
      --cfg job prints the config, --multirun sweeps, --config-dir adds a folder of configs.
      --hydra-help lists Hydra's other flags.
