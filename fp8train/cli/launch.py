"""Start a run on several processes, in Docker, under Slurm or on Kubernetes."""

from fp8train.cli.arguments import choose

LAUNCHERS = {
    "local": "several processes on this machine",
    "docker": "the image, on one node or on each of several",
    "slurm": "a batch job that requeues itself",
    "kubernetes": "an Indexed Job, with a pod for each node",
}


def run(arguments: list[str]) -> int:
    usage = f"fp8train launch WHERE [OPTION ...] [KEY=VALUE ...]\n\n{__doc__}"
    launcher = choose(arguments, usage, "launcher", "launch", LAUNCHERS)
    return launcher.main(f"fp8train launch {arguments[0]}", arguments[1:]) if launcher else 0
