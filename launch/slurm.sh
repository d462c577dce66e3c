#!/usr/bin/env bash
# Train under Slurm, one process on each node, across any number of time limits.
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sh [KEY=VALUE ...]
#   launch/slurm.sh --dry-run [--env NAME=VALUE ...] [KEY=VALUE ...]
#
# Submit it with fp8train on the PATH, from a folder that all nodes share. Five minutes before the
# limit it saves, and requeues itself. After a failure it resumes, FP8TRAIN_RETRIES times (2).
#
#SBATCH --job-name=fp8train
#SBATCH --output=fp8train-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
set -uo pipefail

dry_run=false variables=() overrides=()
while (($#)); do
    case $1 in
        --dry-run) dry_run=true ;;
        --help | -h) sed -n '2,8s/^# \{0,1\}//p' "$0" && exit ;;
        --env=*) variables+=("${1#--env=}") ;;
        --env) variables+=("${2:-}") && shift ;;
        *) overrides+=("$1") ;;
    esac
    shift
done
for variable in "${variables[@]}"; do
    if [[ ! $variable =~ ^[A-Za-z_][A-Za-z0-9_]*= ]]; then
        echo "error: --env $variable is not NAME=VALUE." >&2
        exit 2
    elif [[ $variable =~ ^AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)= ]]; then
        echo "error: --env ${variable%%=*} would show in the job's description. Export it." >&2
        exit 2
    fi
done

# The processes end together by themselves. srun must not kill one that is still saving.
command=(srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none)
((${#variables[@]})) && command+=(env "${variables[@]}")
command+=(fp8train train "${overrides[@]}")

if $dry_run; then
    grep '^#SBATCH' "$0"
    echo "${command[@]@Q}"
    exit
fi
if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "error: this is a batch script. Submit it with sbatch, or pass --dry-run." >&2
    exit 2
fi

ending=
# Without --batch, scancel reaches the tasks. SIGTERM to srun itself would kill them unsaved.
trap 'ending=limit; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'ending=slurm' TERM # Cancelled or preempted: Slurm tells the tasks, and decides what follows.
saved=$(mktemp)
trap 'rm -f "$saved"' EXIT

# A trap runs only while the shell waits for a job in the background, and it cuts that wait short.
train() {
    "${command[@]}" > >(trap '' TERM && sed --unbuffered "/^saved step /w $saved") &
    local srun=$!
    while kill -0 "$srun" 2>/dev/null; do wait "$srun"; done
    wait "$srun"
}

for ((retries = ${FP8TRAIN_RETRIES:-2}; ; retries--)); do
    train
    code=$?
    [[ -z $ending && $retries -gt 0 && ! $code =~ ^(0|2|3|130|143)$ ]] || break
    echo "fp8train exited with $code. Resuming; retries left: $((retries - 1))." >&2
done

# A run that has saved its step exits 1 if its mirror is behind. The next job catches up.
if [[ $ending == limit && ($code == 143 || ($code == 1 && -s $saved)) ]]; then
    if [[ -s $saved ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    else # It would do the same again, for ever.
        echo "error: the time limit came before the first step. Raise --time." >&2
    fi
fi
exit "$code"
