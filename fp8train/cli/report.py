"""Write one HTML page about a run, or about several side by side. It needs no network."""

from pathlib import Path

from fp8train.cli.arguments import Command
from fp8train.config.plugins import load_plugins
from fp8train.errors import UsageError
from fp8train.files import make_folder, read_object
from fp8train.stores.urls import in_store, run_name
from fp8train.tools.report.runs import COMPARISON, LoggedRun, find_runs
from fp8train.tracking.console import say


def run(arguments: list[str]) -> int:
    parser = Command("report", __doc__)
    parser.add("runs", "RUN", "a run, a sweep or a comparison; or a mirror's URL", nargs="+")
    parser.add("--out", "FILE", "by default report.html in the first RUN, or here for a URL")
    parser.add_plugins()
    options = parser.read(arguments)
    load_plugins(options["plugins"])
    named = options["runs"]
    runs = [LoggedRun(path) for path in find_runs(named)]
    first = Path() if in_store(named[0]) else Path(named[0]).expanduser()
    out = Path(options.get("out") or first / "report.html").expanduser().absolute()

    from fp8train.tools.report.page import write_report

    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    # Only a report is overwritten: a forgotten word must not cost a file.
    if out.exists() and out.stat().st_size and out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {out} exists, and is no web page. Name another file.")
    make_folder(out.parent, "--out")
    is_folder = len(named) == 1 and not in_store(named[0])
    verdict = read_object(first / COMPARISON).get("result") if is_folder else None
    write_report(runs, out, verdict)
    document = {"report": str(out), "runs": [run_name(run.path) for run in runs]}
    parser.show(document, lambda _: say(f"wrote {out}"))
    return 0
