"""Times `report` on a made-up run of 80 layers and 100,000 steps, written by the real loggers."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fp8train.numerics.diagnosis import EXPONENTS
from fp8train.runs.folder import RunFolder
from fp8train.runs.settings import load_config
from fp8train.tracking.tracker import Record, RunInfo
from fp8train.tracking.trackers.jsonl import JsonLines
from fp8train.tracking.trackers.tensorboard import STATISTICS, Board

SITES = ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
KINDS = [f"{site}/{role}" for site in SITES for role in ("input", "weight", "gradient")]


def make_up(run: Path, layers: int, steps: int) -> None:
    """Every figure is noise, the hardest case for the pictures' size."""
    config = load_config([f"model.layers={layers}"]).resolved(steps=steps, tokenizer_size=256)
    assert config.log.every and config.diagnostics.every
    RunFolder(run).write_config(config)
    rng = np.random.default_rng(0)
    metrics, board = (kind(RunInfo(run, {}, resume_after=0)) for kind in (JsonLines, Board))
    for step in range(config.log.every, steps + 1, config.log.every):
        row = {"step": step, "loss": 2 + 9 * step**-0.3 + rng.normal(0, 0.05)}
        row |= {"val_loss": 2 + 9 * step**-0.3} if step % 1000 == 0 else {}
        stats = {k: {s: 10 ** rng.uniform(-12, 0, layers) for s in STATISTICS} for k in KINDS}
        for tracker in (metrics, board):
            tracker.log(Record(step, row, stats))
        if step % config.diagnostics.every == 0:
            found: dict[str, np.ndarray] = {
                "error": rng.random(layers),
                "outrun": rng.random(layers),
            }
            found["exponents"] = rng.integers(1000, size=(layers, len(EXPONENTS)))
            board.log_diagnostics(step, dict.fromkeys(KINDS, found))
    board.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        make_up(run, args.layers, args.steps)
        logs = sum(path.stat().st_size for path in run.glob("tensorboard/*"))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fp8train", "report", folder], check=True)
        seconds, size = time.perf_counter() - start, (run / "report.html").stat().st_size
    print(f"{logs / 1e6:,.0f} MB of events: {seconds:.1f} s, for a page of {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
