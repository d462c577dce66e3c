"""A user's program, which starts with no JAX and no logging: `python program.py CORPUS`."""

import logging
import os
import signal
import sys
import threading

import jax

import fp8train


def surroundings():
    loggers = map(logging.getLogger, (None, "fp8train", "absl", "jax._src.xla_bridge"))
    return (
        [(x.level, x.propagate, list(x.handlers), list(x.filters)) for x in loggers],
        [signal.getsignal(number) for number in signal.valid_signals()],
        (threading.excepthook, sys.excepthook, sys.stdout, sys.stderr),
        [os.environ.get(name) for name in ("JAX_PLATFORMS", "XLA_PYTHON_CLIENT_MEM_FRACTION")],
        jax.config.values["jax_platforms"],
    )


def main(corpus):
    small = {"model": {"layers": 1, "width": 32}, "seq_len": 32, "batch_size": 8, "steps": 2}
    small |= {"precision": "fp32", "data.path": corpus}
    before = surroundings()
    assert fp8train.plan(**small, rules="dp", accumulate=1, **{"model.remat": "full"})["command"]
    first = fp8train.train(**small)
    model = fp8train.load(first)
    texts = model.generate("the", max_tokens=3, chat=True)

    split = fp8train.train(**small, mesh="4x2")
    assert abs(split.summary["val_loss"] - first.summary["val_loss"]) < 1e-4
    assert len(jax.devices()) == 8
    assert model.generate("the", max_tokens=3, chat=True) == texts
    again = fp8train.train(**small)  # Its default mesh is still one device.
    assert [x.summary["devices"]["mesh"] for x in (first, split, again)] == ["1x1", "4x2", "1x1"]
    # XLA splits a long sum among a thread for each CPU device, so the last bit may move.
    assert abs(again.summary["val_loss"] - first.summary["val_loss"]) < 2e-6
    assert surroundings() == before, (surroundings(), before)


if __name__ == "__main__":
    main(sys.argv[1])
