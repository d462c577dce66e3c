"""`plan`, `verify` and `compare`. Each checks its input before it loads JAX."""

import contextlib
import gc
import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8train.api.calls import PathLike, folder_name, python_call
from fp8train.api.one_card import claim, in_a_child
from fp8train.config.keywords import as_overrides
from fp8train.config.parse import Count, Positive, convert
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import PlanRequest, read_request

Document = dict[str, Any]
"""What a command prints with --json."""

_PICTURES = (".png", ".svg", ".pdf")
_HLO_START = b"HloModule"


@python_call()
def plan(
    *overrides: str,
    config_dir: PathLike | None = None,
    compile: bool = False,
    roofline: PathLike | None = None,
    bench: PathLike | Sequence[PathLike] = (),
    **settings: Any,
) -> Document:
    """Rank the ways to run a config on `hardware`, and return what `plan --json` prints.

    It takes overrides as `train` does, with `devices` and a GPU-hour's `price`, and needs no GPU.
    `compile` confirms the best candidate's memory, `roofline` is a picture to write, and `bench`
    has files of measured rates. If nothing fits, the first candidate's "fits" is false.

        fp8train.plan(model="llama_8b", seq_len=8192, devices=8)["command"]
    """
    files = [bench] if isinstance(bench, str | os.PathLike) else bench
    return search(as_overrides(overrides, settings), config_dir, compile, roofline, files)[0]


def search(
    overrides: list[str],
    config_dir: PathLike | None = None,
    compile: bool = False,
    roofline: PathLike | None = None,
    bench: Sequence[PathLike] = (),
) -> tuple[Document, PlanRequest, float | None]:
    """Carry out `plan`, and return the document with the request and the price behind it."""
    picture = Path(roofline) if roofline else None
    if picture and not (picture.suffix.lower() in _PICTURES and _is_writable(picture)):
        raise UsageError(
            f"--roofline {picture} cannot be written. Name a .png, .svg or .pdf file in an "
            "existing folder."
        )
    devices, others = _take_number(overrides, "devices", Count)
    price, others = _take_number(others, "price", Positive)
    request = read_request(others, devices, folder_name(config_dir))
    if compile and not claim(request.space.config.hardware):
        return in_a_child(python_call()(search), overrides, config_dir, compile, roofline, bench)

    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Traces are many small objects, and scanning them is slow.
            gc.disable()
            stack.callback(gc.enable)
        from fp8train.parallel.devices import cpu_only
        from fp8train.tools.plan import calibration, report

        stack.enter_context(cpu_only())
        config = request.space.config
        for path in bench:
            config = replace(config, hardware=calibration.calibrated(config.hardware, Path(path)))
        request = replace(request, space=replace(request.space, config=config))
        document = report.plan(request, price=price, compiling=compile)
    if picture and document["candidates"][0]["fits"]:
        from fp8train.tools.plan.chart import draw

        draw(document, config.hardware, picture)
    return _plain(document), request, price


@python_call()
def verify(
    *overrides: str,
    config_dir: PathLike | None = None,
    hlo: PathLike | None = None,
    **settings: Any,
) -> Document:
    """Compile the training step for `hardware`, and return what `verify --json` prints.

    It takes overrides as `train` does, and needs the cuda extra, but no GPU. `hlo` is a file for
    the optimized HLO. The key "failures" lists the matmuls that do not run as the recipe says.

        assert not fp8train.verify(precision="fp8", mesh="4x2")["failures"]
    """
    config = load_config(as_overrides(overrides, settings), folder_name(config_dir))
    if hlo:
        _check_replaceable(Path(hlo))
    if not claim(config.hardware):
        return in_a_child(verify, *overrides, config_dir=config_dir, hlo=hlo, **settings)

    from fp8train.parallel.devices import cpu_only
    from fp8train.tools.verify import report

    with cpu_only():
        result = report.verify(config)
    if hlo:
        Path(hlo).write_text(result.hlo, encoding="utf-8")
    return _plain(result.report)


@python_call()
def compare(
    *overrides: str,
    config_dir: PathLike | None = None,
    baseline: str = "bf16",
    compact_baseline: bool = False,
    seeds: int = 6,
    tolerance: float | str = "0.5%",
    **settings: Any,
) -> Document:
    """Train the recipe and a `baseline` in pairs, and return what `compare --json` prints.

    It takes overrides as `train` does. It trains at most `seeds` pairs, and `tolerance` is the gap
    in validation loss that you accept. The "verdict" is "safe", "worse" or "inconclusive". The
    baseline has the optimizer's full state, unless `compact_baseline` is set.

        fp8train.compare("data.path=corpus.txt", precision="fp8", tolerance=0.01)["verdict"]
    """
    from fp8train.tools.compare.verdict import FEWEST_SEEDS, MOST_SEEDS

    if seeds not in range(FEWEST_SEEDS, MOST_SEEDS + 1):
        raise UsageError(
            f"--seeds {seeds} cannot work: fewer than three seeds say too little about the "
            f"noise, and {MOST_SEEDS} is the limit. Use {FEWEST_SEEDS} to {MOST_SEEDS}."
        )
    text = str(tolerance)
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        raise UsageError(f"--tolerance {text} is no share. Write it as 0.5% or as 0.005.")
    folder = folder_name(config_dir)
    config = load_config(as_overrides(overrides, settings), folder)
    theirs = load_config([f"precision={baseline}"], folder).precision

    from fp8train.tools.compare import pairs, trial

    against = pairs.Baseline(theirs, compact_baseline)
    return _plain(trial.compare(config, against, int(seeds), share))


def _plain(document: Document) -> Document:
    return json.loads(json.dumps(document))


def _take_number(overrides: list[str], key: str, hint: Any) -> tuple[Any, list[str]]:
    """Return the number that the overrides give `key`, if any, and the other overrides."""
    own = [x for x in overrides if x.lstrip("+").partition("=")[0] == key]
    value: Any = own[-1].partition("=")[2] if own else "null"
    with contextlib.suppress(ValueError):
        value = json.loads(value) if value == "null" or value.isdecimal() else float(value)
    return convert(hint | None, value, key), [x for x in overrides if x not in own]


def _is_writable(path: Path) -> bool:
    return path.parent.is_dir() and not path.is_dir()


def _check_replaceable(hlo: Path) -> None:
    """Refuse to write over anything but earlier HLO, such as a config or a plugin."""
    if not _is_writable(hlo):
        raise UsageError(f"--hlo {hlo} cannot be written. Name a file in an existing folder.")
    if hlo.is_file():
        with hlo.open("rb") as file:
            if not _HLO_START.startswith(file.read(len(_HLO_START))):
                raise UsageError(f"--hlo {hlo} exists, and holds no HLO. Name another file.")
