"""`python -m fp8train` is the `fp8train` command."""

from fp8train.cli.main import main

if __name__ == "__main__":
    main()
