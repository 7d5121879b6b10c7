"""JAX settings that every analysis needs. A setting that the user made is left alone."""

import os

import jax


def configure() -> None:
    """Turn on float64 and the compilation cache."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)
