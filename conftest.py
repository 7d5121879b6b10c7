"""Settings for the tests and for the examples in docstrings."""

import os
from pathlib import Path

# Set before JAX is imported, so that the tests leave the user's own cache alone. Each worker has
# a folder, since JAX warns when it reads an entry that another process is still writing.
_cache = Path(__file__).with_name(".jax_cache") / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_cache)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
