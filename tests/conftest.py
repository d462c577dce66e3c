import gc
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import tempfile
from pathlib import Path

import tests.environment  # noqa: F401

gc.set_threshold(50_000, 20, 20)  # Tracing makes millions of objects, which JAX's caches keep.

# Before JAX loads: the tests run on virtual CPU devices, offline, with caches of their own.
_scratch = tempfile.TemporaryDirectory(prefix="fp8train-tests-")
os.environ.update(JAX_PLATFORMS="cpu", XDG_CACHE_HOME=_scratch.name, HF_HUB_OFFLINE="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ["HF_HOME"] = f"{_scratch.name}/huggingface"
# The programs are tiny, so they are not worth optimizing. Compiled in several parts, a kernel may
# fuse a multiply with an add in one program and not in the next.
_flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _flags += " --xla_cpu_use_fusion_emitters=false"  # The older code generator takes half as long.
os.environ["XLA_FLAGS"] = f"{_flags} {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Nothing reads them in the HLO.
# In the workers, glibc keeps freed memory in large pages, which spares each compile its faults.
_malloc = {"hugetlb": 1, "top_pad": 2**26, "trim_threshold": 2**30}
os.environ.setdefault(
    "GLIBC_TUNABLES", ":".join(f"glibc.malloc.{name}={value}" for name, value in _malloc.items())
)
# Many tests compile the same ones. The workers inherit this folder, and so share it.
_compiles = os.environ.setdefault("FP8TRAIN_TEST_COMPILES", f"{_scratch.name}/xla")

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from fp8train.kernels.trials import child, choosing  # noqa: E402
from tests.helpers import prose, run_command  # noqa: E402
from tests.sharing import parse_shipped_configs_once, sharing  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", _compiles)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
parse_shipped_configs_once()


def _missing(what):
    """CI provides everything, so there a skip would hide a test that never ran."""
    (pytest.fail if os.environ.get("FP8TRAIN_REQUIRE_ALL") else pytest.skip)(what)


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_checked_in_this_process():
    """A child would take seconds to start, and compile again what this process has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "verdicts", child.verdicts_here)
        yield


@pytest.fixture
def untried_kernels(monkeypatch):
    """Skips the kernels' trials, so that a faulty one fails the test and does not give way."""
    monkeypatch.setattr(choosing, "chosen", lambda kernels, *_, **__: kernels)


@pytest.fixture(scope="module")
def shared_programs():
    """A module's tests trace each program once between them: see `tests.sharing`."""
    with sharing():
        yield


@pytest.fixture
def strict():
    """A silent upcast or broadcast is an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="session")
def cuda_extra():
    try:
        importlib.metadata.version("jax-cuda13-plugin")
    except importlib.metadata.PackageNotFoundError:
        _missing("needs the cuda extra")


@pytest.fixture
def step_alone(monkeypatch):
    """Spares `verify` the compiles of a run's other parts, for a test that reads only the step."""
    monkeypatch.setattr("fp8train.tools.verify.report.beside_the_step", lambda program: {})


@pytest.fixture(scope="session")
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
    return found or _missing("needs chromium on the PATH")


@pytest.fixture(scope="session")
def needs():
    """Says what a test needs that the `test` extra does not bring."""

    def check(*programs, module=None):
        for program in programs:
            if not shutil.which(program):
                _missing(f"needs the program {program}")
        if module and not importlib.util.find_spec(module):
            _missing(f"needs {module}, of the dev extra")
        return module and importlib.import_module(module)

    return check


@pytest.fixture(scope="session")
def reference():
    """`transformers`. CI has torch on one version of Python, and says so."""
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        return importlib.import_module("benchmarks.reference")
    required = os.environ.get("FP8TRAIN_REQUIRE_TORCH")
    (pytest.fail if required else pytest.skip)("needs the reference extra")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("FP8TRAIN_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        _missing("FP8TRAIN_REFERENCE_DATA does not name a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(prose(20_000))
    return path


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `fp8train ARGUMENTS` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.fixture
def notices():
    """The notices that the code under test gives."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fp8train").addHandler(handler)
    yield messages
    logging.getLogger("fp8train").removeHandler(handler)
