#!/usr/bin/env bash
# Builds the images with buildah, which needs no engine, and uses each one. Run it as root.
#
#   launch/try_image.sh [--python PREFIX] [cpu] [cuda]
#
# cpu: train, stop by SIGTERM and resume, as the image's user. cuda: verify, which needs no GPU.
# With --python nothing is pulled: the base is made of debootstrap's Debian and that Python 3.12.
set -euo pipefail
cd "$(dirname "$0")/.."

python='' devices=()
while (($#)); do
    case $1 in
        --python) python=$2 && shift ;;
        cpu | cuda) devices+=("$1") ;;
        *) sed -n '2,7s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
    esac
    shift
done
((${#devices[@]})) || devices=(cpu cuda)

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"
export BUILDAH_ISOLATION=chroot
buildah=(buildah --storage-driver vfs --root "$scratch/store" --runroot "$scratch/state")
stage() { echo "== $* (at $SECONDS s)"; }
fail() { echo "error: $*" >&2 && exit 1; }

# Like the official image: Debian, and a Python under /usr/local. It trusts what this machine does.
make_base() {
    local root=$scratch/debian certificates=/etc/ssl/certs/ca-certificates.crt container
    local libraries=libssl3,libffi8,libsqlite3-0,libbz2-1.0,liblzma5,libreadline8,libexpat1
    debootstrap --variant=minbase --include="ca-certificates,$libraries" bookworm "$root" >/dev/null
    cp -a "$python/." "$root/usr/local"
    cp "$certificates" "$root$certificates"
    chroot "$root" ldconfig
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" copy --quiet "$container" "$root" /
    "${buildah[@]}" config --env PIP_CERT="$certificates" \
        --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    "${buildah[@]}" commit --quiet --rm "$container" localhost/base >/dev/null
    rm -rf --one-file-system "$root"
}

# Sets `inside` to the command that runs the image's own entry point, as its own user.
build() {
    local container entry
    "${buildah[@]}" build --quiet --build-arg DEVICE="$1" "${base[@]}" --tag "localhost/$1" .
    container=$("${buildah[@]}" from --pull-never "localhost/$1")
    read -ra entry < <("${buildah[@]}" inspect --type image \
        --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}{{println}}' "localhost/$1")
    # Else buildah 1.28 may mount the image's own empty volumes in place of ours.
    "${buildah[@]}" config --volume /workspace/runs- --volume /cache- "$container"
    install -d --owner 1000 --group 1000 "$scratch/runs" "$scratch/cache"
    # An engine signals the entry point, but buildah would kill it: so it leaves its process id.
    # shellcheck disable=SC2016
    inside=("${buildah[@]}" run --env TINI_SUBREAPER=1 --volume "$scratch/runs:/workspace/runs"
        --volume "$scratch/cache:/cache" "$container"
        -- sh -c 'echo $$ >/cache/pid && exec "$@"' sh "${entry[@]}")
}

try_cpu() {
    local run=$scratch/runs/a code=0
    local train=(train run_dir=runs/a precision=fp8 mesh=2x2 model.layers=2 steps=60 log.every=1)
    "${inside[@]}" "${train[@]}" >"$scratch/first.log" &
    until [[ -s $run/metrics.jsonl ]]; do
        kill -0 $! || fail "the run ended before its first step: $(cat "$scratch/first.log")"
        sleep 0.2
    done
    kill -TERM "$(cat "$scratch/cache/pid")"
    wait $! || code=$?
    [[ $code == 143 ]] || fail "SIGTERM gave exit code $code"
    grep '^saved step' "$scratch/first.log" || fail "SIGTERM saved nothing"
    "${inside[@]}" "${train[@]}" | grep 'resumed at step\|step 60/60'
    grep -q '"status": "finished"' "$run/summary.json" || fail "the resumed run did not finish"
    [[ $(wc -l <"$run/metrics.jsonl") == 60 ]] || fail "a step was lost, or logged twice"
    [[ $(stat --format %u "$run/summary.json") == 1000 ]] || fail "the run was not user 1000's"
}

# Each kind of attention, at the sizes of Llama 3 8B. No fast path may give way.
try_cuda() {
    local -A attention=([data.pack=false]=cuDNN [data.pack=true]=Pallas)
    local rows found
    for rows in "${!attention[@]}"; do
        found=$("${inside[@]}" verify experiment=llama_8b_8k model.layers=2 "$rows" | sed -n '/^Kernels/,$p')
        echo "$found"
        grep -qx "Kernels: Pallas; attention in ${attention[$rows]}; layers unrolled" <<<"$found" ||
            fail "with $rows the step is not on its tuned path"
    done
    # No GPU is mounted here, so a launcher's request for one must end the run.
    found=$("${inside[@]::${#buildah[@]}+1}" --env FP8TRAIN_REQUIRE_GPU=1 \
        "${inside[@]:${#buildah[@]}+1}" train steps=1 2>&1) && fail "it trained on the CPU"
    grep 'asked for GPUs' <<<"$found" || fail "$found"
}

base=()
if [[ $python ]]; then
    stage "The base"
    make_base
    base=(--pull-never --build-arg BASE=localhost/base)
fi
for device in "${devices[@]}"; do
    stage "Building the $device image"
    build "$device"
    stage "Using it"
    "try_$device"
done
stage Done
