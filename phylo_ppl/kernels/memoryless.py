"""Transition probabilities in closed form, where every state enters a given one at one rate.

That covers every chain of two states, and equal rates among any number.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.custom_jvp
def memoryless_matrices(inflow: Array, times: Array) -> Array:
    """Return ``exp(Q t)``, with axes (times, from, to), where ``Q[i, j] = inflow[j]``."""
    return _assemble(inflow, *_decay(inflow.sum(), times))


def _decay(rate: Array, times: Array) -> tuple[Array, Array]:
    """Return ``exp(-rate t)`` and its integral from 0 to t."""
    lost = -jnp.expm1(-rate * times)
    exposure = jnp.where(rate > 0, lost * (1 / jnp.where(rate > 0, rate, 1)), times)
    return lax.optimization_barrier((jnp.exp(-rate * times), exposure))


def _assemble(inflow: Array, stay: Array, exposure: Array) -> Array:
    size = len(inflow)
    flat = stay[:, None] * np.eye(size).ravel() + exposure[:, None] * jnp.tile(inflow, size)
    return flat.reshape(-1, size, size)


@memoryless_matrices.defjvp
def _tangents(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (inflow, times), (inflow_tangent, time_tangents) = primals, tangents
    size, rate, rate_tangent = len(inflow), inflow.sum(), inflow_tangent.sum()
    stay, exposure = _decay(rate, times)
    # The integral of t exp(-rate t), whose closed form cancels for short times.
    x = rate * times
    series = times**2 * (1 / 2 - x * (1 / 3 - x * (1 / 8 - x * (1 / 30 - x * (1 / 144)))))
    moment = jnp.where(
        x < 3e-3, series, (exposure - times * stay) * (1 / jnp.where(rate > 0, rate, 1))
    )
    # As one matrix product, the sum over branches in the gradient is fast.
    identity, rows = np.eye(size).ravel(), jnp.tile(inflow, size)
    by_rates = jnp.stack([exposure, times * stay, moment]).T @ jnp.stack(
        [jnp.tile(inflow_tangent, size), -rate_tangent * identity, -rate_tangent * rows]
    )
    by_times = (stay * time_tangents)[:, None] @ (rows - rate * identity)[None]
    return _assemble(inflow, stay, exposure), (by_rates + by_times).reshape(-1, size, size)
