"""Settings for the tests and for the examples in docstrings, made before JAX is imported."""

import gc
import os
from pathlib import Path

import pytest

# The workers share one cache, and leave the user's own alone.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).with_name(".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Most tests take longer to compile than to run. `XLA_FLAGS= pytest` compiles as users do.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
# Tracing makes many objects that live long, which frequent collections would walk in vain.
gc.set_threshold(100_000)


@pytest.fixture(scope="module", autouse=True)
def _room_for_each_file():
    """Many tests compile without a model, which is where the package looks for room."""
    from phylo_ppl.inference.compilation import make_room

    make_room()
