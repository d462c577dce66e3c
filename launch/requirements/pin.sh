#!/usr/bin/env bash
# Writes cpu.txt and cuda.txt, the exact versions in the image. Needs uv. Pass --upgrade to move on.
set -euo pipefail
cd "$(dirname "$0")"

# The newest on which the whole tuned step compiles with no GPU, so that verify sees what trains.
jax=0.11.2

pin() {
    printf 'hatchling\njax==%s\n' "$jax" | uv pip compile --quiet --no-header --no-annotate \
        --python-version 3.12 --python-platform x86_64-manylinux_2_36 ../../pyproject.toml - \
        --extra tensorboard --extra wandb --extra mlflow --extra s3 --extra gcs "$@"
}
pin --extra cuda --output-file cuda.txt "$@" >/dev/null
pin --constraint cuda.txt >cpu.txt
