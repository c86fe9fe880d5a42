"""Set-up for the tests and for the examples in docstrings."""

import gc
import os
import random
import re
import tempfile
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

import jmp_scaling
from jmp_scaling._jax import kernel_check
from jmp_scaling._scale import reads

# Otherwise each worker, and each program that a test starts, takes 75% of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A CPU's `jit` would drop roundings to 16 bits that an accelerator makes, and so hide faults.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
if jax.__version_info__ < (0, 11):  # Its older code generator compiles faster.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000, 20, 20)  # Tracing makes so many objects that the default costs a tenth.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

SHARES = 4
collect_ignore = ["jmp_scaling/torchax.py"]  # It has no doctest, and importing it needs PyTorch.
os.environ["KERAS_BACKEND"] = "jax"


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="see tests/rehearsal.py")
    parser.addoption("--skip-missing", action="store_true", help="skip what lacks a package")
    parser.addoption("--share", metavar="SEED", help=f"run 1 in {SHARES} tests, picked by SEED")


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        # The tests of JAX's names are quick, and are the first to tell versions apart.
        return (
            item.path.parent.name == "jaxpr"
            or random.Random(seed + item.nodeid).randrange(SHARES) == 0
        )

    if (seed := config.getoption("--share")) is not None:
        config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
        items[:] = filter(is_chosen, items)


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: runs long enough to repay LLVM's optimizations")
    config.addinivalue_line("markers", "kernel_trial: the library tries the fixture `twin` first")
    for harmless in (
        # One worker read an entry while another was writing it. JAX then compiles the program.
        "Error reading persistent compilation cache entry",
        # Such programs must miss the cache, because tests watch XLA partition them.
        "This program has a kernel on an Auto mesh",
    ):
        config.addinivalue_line("filterwarnings", f"ignore:{harmless}")
    if not hasattr(config, "workerinput"):  # The workers of xdist inherit the variable.
        folder = tempfile.TemporaryDirectory(prefix="jax-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TEST_COMPILATION_CACHE"] = folder.name
    if config.getoption("--rehearse-gpu"):
        from tests import rehearsal

        rehearsal.start()


def _skip_if_missing(node, report):
    missing = report.failed and re.search(r"No module named '(\w+)'", str(report.longrepr))
    if missing and node.config.getoption("--skip-missing"):
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 0, f"{missing[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_missing(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_missing(item, (yield))


def _configure_jax(name, value):
    """Sets one of JAX's options, in this process and in the programs that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation_cache():
    """Compiles each program once in a run. Loading even the smallest is ten times as fast."""
    if jax.default_backend() == "cpu":
        folder = jax.config.jax_compilation_cache_dir or os.environ["TEST_COMPILATION_CACHE"]
        _configure_jax("jax_compilation_cache_dir", folder)
        _configure_jax("jax_persistent_cache_min_compile_time_secs", 0)
        _configure_jax("jax_persistent_cache_enable_xla_caches", "none")
        compilation_cache.reset_cache()  # JAX looks for a cache only at its first compilation.


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """Takes what earlier modules left in JAX's caches out of the collector's sight."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Turns LLVM's optimizations off on a CPU, which halves the time. XLA's own passes stay on."""
    is_short = request.node.get_closest_marker("optimized") is None
    _configure_jax("jax_disable_most_optimizations", is_short and jax.default_backend() == "cpu")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, js=jmp_scaling)


@pytest.fixture(autouse=True)
def _every_fallback_warns(monkeypatch):
    """A fallback's warning is an error in tests, and would otherwise come once in a process."""
    monkeypatch.setattr(kernel_check, "_warned", set())


@pytest.fixture(autouse=True)
def _no_loss_scale_was_read(monkeypatch):
    """Otherwise an earlier test would decide whether an unscaled gradient is an error."""
    monkeypatch.setattr(reads, "_traced", weakref.WeakSet())
    monkeypatch.setattr(reads, "_count", 0)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Wraps a function so that a test covers it both eagerly and under `jit`."""
    return jax.jit if request.param == "jit" else lambda fn: fn


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def twin(request, monkeypatch):
    """Makes `tests.twin.Twin` the only attention kernel. Returns the specs that it is given.

    The library tries a kernel before it relies on it. That doubles a test's time, so the trial
    runs only in tests that are marked `kernel_trial`.
    """
    from jmp_scaling._rewrites.attention import attention_kernels
    from tests.twin import Twin

    monkeypatch.setattr(attention_kernels, "KERNELS", [Twin()])
    monkeypatch.setattr(Twin, "forms", [])
    if request.node.get_closest_marker("kernel_trial") is None:
        monkeypatch.setattr(Twin, "check", lambda *_: None)
    return Twin.forms


@pytest.fixture
def as_if_on_gpu(monkeypatch):
    """Makes the package take the CPU for an NVIDIA GPU, so that a GPU's rewrites run here."""
    from jmp_scaling._jax import target

    real, gpu = target._target, dict(platform="cuda", device=None)
    monkeypatch.setattr(target, "_target", lambda *args: real(*args)._replace(**gpu))
    monkeypatch.setattr(target.Target, "default", lambda mesh: target.Target("cuda", None))


@pytest.fixture
def without_gpu_rewrites(monkeypatch):
    """Makes a GPU trace the forms that a CPU gets, for a test that knows their exact roundings."""
    from jmp_scaling._jax import target

    monkeypatch.setattr(target.Target, "default", lambda mesh: target.Target("cpu", None))


@pytest.fixture
def on_cpu(pytestconfig, without_gpu_rewrites):
    """Runs a test on the CPU even beside a GPU, for bounds that a float32 matmul in TF32 misses."""
    if pytestconfig.getoption("--rehearse-gpu"):
        pytest.skip("The rehearsal has no true CPU.")
    with jax.default_device(jax.devices("cpu")[0]):
        yield
