"""Train in the image, with TensorBoard beside it. For several nodes, run this on each.

example: fp8train launch docker data.path=data/corpus.jsonl run_dir=runs/mine
         fp8train launch docker --nodes 2 --node 0 --coordinator node0 mesh=2x8 run_dir=runs/a
"""

from __future__ import annotations

import argparse
import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

from fp8train.launch.common import (
    KEY_FILES,
    NEEDS_GPUS,
    PORT,
    WORKSPACE,
    LaunchParser,
    count,
    exit_code,
    place,
    require,
    show,
    start,
)

# By name, so that no value is ever printed. A folder of the host would mean nothing inside.
PASSED_ON = re.compile(r"HF_TOKEN|(NCCL|XLA)_\w+|(WANDB|MLFLOW)_\w+(?<!_DIR)")
# For each kind of store: its URLs, its client's variables, and those that name a file, with the
# file's usual place. A container that is given no such URL gets none of them.
STORES = {
    r"s3://": (
        r"AWS_\w+",
        {
            "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
            "AWS_CONFIG_FILE": "~/.aws/config",
            "AWS_CA_BUNDLE": "",
            "AWS_WEB_IDENTITY_TOKEN_FILE": "",
        },
    ),
    r"gc?s://": (
        r"GOOGLE_CLOUD_\w+|NO_GCE_CHECK|STORAGE_EMULATOR_HOST",
        {"GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json"},
    ),
}
INFINIBAND = Path("/dev/infiniband")


def main(program: str, arguments: list[str]) -> int:
    options, overrides = read_arguments(program, arguments)
    name = f"fp8train-{os.getpid()}"
    train = trainer(options, name, overrides)
    board = tensorboard(options, f"{name}-tensorboard")
    if options.dry_run:
        for command in filter(None, (board, train)):
            show(command)
        return 0
    require("docker")
    for folder in (options.runs, options.cache):  # Docker would make them for root.
        folder.mkdir(parents=True, exist_ok=True)

    serving = bool(board) and not subprocess.run(board, stdout=subprocess.DEVNULL).returncode
    if serving:
        print(f"TensorBoard is at http://{options.tensorboard}", flush=True)
    elif board:
        print("note: training goes on without TensorBoard.", file=sys.stderr)
    try:
        return exit_code(start(train))
    finally:
        if serving:
            subprocess.run(["docker", "stop", f"{name}-tensorboard"], stdout=subprocess.DEVNULL)


def read_arguments(program: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = LaunchParser(program, __doc__)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fp8train-docker")
    add = parser.add_argument
    add("--image", default="fp8train", help="default: fp8train")
    add("--gpus", default="all", help="as for `docker run`, or none (default: all)")
    add("--runs", type=Path, default=Path("runs"), metavar="DIR", help="runs/ (default: ./runs)")
    add("--data", type=Path, metavar="DIR", help="data/, read-only (default: ./data, if any)")
    add("--cache", type=Path, default=cache, metavar="DIR", help="for tokens, models and compiles")
    add("--nodes", type=count, default=1, metavar="N", help="default: 1")
    add("--node", type=int, metavar="I", help="this one's number, from 0")
    add("--coordinator", metavar="HOST[:PORT]", help=f"node 0 (default port: {PORT})")
    add("--tensorboard", default="127.0.0.1:6006", metavar="ADDRESS:PORT", help="or none")
    options, overrides = parser.read(arguments)

    if options.nodes > 1 and not (options.coordinator and options.node in range(options.nodes)):
        last = options.nodes - 1
        parser.error(f"--nodes {options.nodes} needs --coordinator, and --node from 0 to {last}")
    if options.nodes == 1 and (options.coordinator or options.node):
        parser.error("--coordinator and --node need --nodes")
    if not re.fullmatch(r"none|.+:[0-9]+", options.tensorboard):
        parser.error("--tensorboard takes ADDRESS:PORT, such as 127.0.0.1:6007, or none")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if not options.data and Path("data").is_dir():
        options.data = Path("data")
    return options, overrides


def trainer(options: argparse.Namespace, name: str, overrides: list[str]) -> list[str]:
    command = [*container(name), "--stop-timeout=600"]  # `docker stop` waits for the checkpoint.
    variables = options.env
    if options.gpus != "none":
        command += [f"--gpus={options.gpus}"]
        variables = NEEDS_GPUS | variables
    # NCCL passes data through shared memory, and pins its buffers.
    command += ["--shm-size=16g", "--ulimit=memlock=-1", "--ulimit=stack=67108864"]
    if options.nodes > 1:
        coordinator = options.coordinator
        coordinator += "" if re.search(r":[0-9]+$", coordinator) else f":{PORT}"
        variables = variables | place(coordinator, options.nodes, options.node)
        command += ["--network=host"]
        if INFINIBAND.exists():
            command += [f"--device={INFINIBAND}", "--cap-add=IPC_LOCK"]
    passed_on, files = for_stores(overrides)
    for variable in sorted(files.keys() - variables.keys()):
        if files[variable].is_file():
            variables = variables | {variable: f"{KEY_FILES}/{variable}"}
            command += [mount(files[variable], variables[variable], "readonly")]
    own = os.environ.keys() - variables.keys() - files.keys()
    inherited = sorted(filter(passed_on.fullmatch, own))
    command += [f"--env={name}" for name in inherited]
    command += [f"--env={name}={value}" for name, value in variables.items()]
    command += [mount(options.runs, f"{WORKSPACE}/runs"), mount(options.cache, "/cache")]
    if options.data:
        command += [mount(options.data, f"{WORKSPACE}/data", "readonly")]
    return [*command, options.image, "train", *overrides]


def for_stores(overrides: list[str]) -> tuple[re.Pattern[str], dict[str, Path]]:
    """Return which variables to pass on, and the files to mount, by the variables that name them.

    A folder of the user's own configs may name any store.
    """
    patterns, files = [PASSED_ON.pattern], {}
    for url, (pattern, usual) in STORES.items():
        if any(re.search(f"{url}|^(--config-dir|-cd)", argument) for argument in overrides):
            patterns.append(pattern)
            files.update({x: Path(os.environ.get(x) or usual[x]).expanduser() for x in usual})
    return re.compile("|".join(patterns)), files


def tensorboard(options: argparse.Namespace, name: str) -> list[str]:
    """Return TensorBoard's command, if any. Docker publishes its port on one address alone."""
    if options.tensorboard == "none" or options.node:
        return []
    return [
        *container(name),
        *("--detach", "--init", f"--publish={options.tensorboard}:6006"),
        mount(options.runs, f"{WORKSPACE}/runs", "readonly"),
        *("--entrypoint=tensorboard", options.image, "--logdir=runs", "--host=0.0.0.0"),
    ]


def container(name: str) -> list[str]:
    """Begin a `docker run` command. It runs as the caller, who then owns what it writes."""
    return ["docker", "run", "--rm", f"--name={name}", f"--user={os.getuid()}:{os.getgid()}"]


def mount(source: Path, target: str, *flags: str) -> str:
    """Return a --mount flag. Docker reads it as CSV, so a path may hold commas and quotes."""
    row = io.StringIO()
    fields = ["type=bind", f"source={source.expanduser().resolve()}", f"target={target}", *flags]
    csv.writer(row).writerow(fields)
    return "--mount=" + row.getvalue().removesuffix("\r\n")
