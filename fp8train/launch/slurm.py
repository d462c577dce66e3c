"""Submit the batch script, which trains across any number of time limits.

example: fp8train launch slurm --nodes 4 --gpus-per-node 8 --time 4:00:00 model=llama_8b mesh=16x2

Submit it from a folder that all nodes share.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sysconfig
import textwrap
from pathlib import Path

from fp8train.launch.common import LaunchParser, require

# A wheel carries the script inside the package; a checkout has it in launch/.
_HERE = Path(__file__).resolve().parent
SCRIPT = (_HERE if (_HERE / "slurm.sh").exists() else _HERE.parents[1] / "launch") / "slurm.sh"

_OF_SBATCH = ("nodes", "gpus-per-node", "time", "partition", "account")


def main(program: str, arguments: list[str]) -> int:
    parser = LaunchParser(program, __doc__)
    for name in _OF_SBATCH:
        parser.add_argument(f"--{name}", dest=name, metavar="X", help="as for sbatch")
    more = "any other of its options, as in --sbatch=--qos=high; repeatable"
    parser.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help=more)
    options, overrides = parser.read(arguments)
    given = [f"--{name}={value}" for name in _OF_SBATCH if (value := vars(options)[name])]
    submit = ["sbatch", *given, *options.sbatch, str(SCRIPT)]
    passed = [*(f"--env={name}={value}" for name, value in options.env.items()), *overrides]
    if options.dry_run:
        print(textwrap.indent(f"{shlex.join(submit)} submits:", "# "), flush=True)
        return subprocess.run(["bash", SCRIPT, "--dry-run", *passed]).returncode
    require("sbatch", "Run this on a login node")
    # The job then finds this very fp8train, even if its environment was never activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.run([*submit, *passed], env={**os.environ, "PATH": path}).returncode
