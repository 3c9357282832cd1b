import contextlib
import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

import bayesjax  # noqa: F401  (turns on float64 before any test makes an array)

# The suite's time is nearly all compilation, which these cut by a third. XLA_FLAGS="" drops them.
QUICK = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("XLA_FLAGS", QUICK)
gc.set_threshold(100_000)
os.environ.setdefault("MPLBACKEND", "agg")

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def frozen_heap():
    """JAX's caches grow to millions of objects, which every full collection would walk again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def room_for_code():
    """Each compiled kernel is mapped into memory, and Linux aborts a process at 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture
def reference():
    """The folder of reference answers whose data cannot be distributed with the project."""
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference answers and their data are not beside this checkout")
    return folder


@pytest.fixture
def no_compilation():
    """A context in which any XLA compilation fails the test."""

    @contextlib.contextmanager
    def context():
        compiled = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                compiled.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert not compiled

    return context
