"""Train a model: `python train.py precision=fp8 mesh=4x2`. The same as `fp8train train`."""

import sys

from fp8train.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
