"""The stationary distribution of a Markov chain."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from phylo_ppl.kernels.transitions import off_diagonal


@jax.jit
def stationary_distribution(rates: Array) -> Array:
    """Return the stationary distribution, or zeros if the chain has several closed classes.

    States are eliminated one by one (Grassmann, Taksar and Heyman's method). It never subtracts,
    so rates that differ by many orders of magnitude lose no accuracy.
    """
    size = len(rates)

    def eliminate(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        # time_in[i, j] is the time spent in j for each unit of time in i, by way of removed states.
        rates, time_in = state
        exits = rates.sum(1)
        removed = jnp.arange(size) == exits.argmax()
        can_leave = exits.max() > 0
        detours = rates @ removed / jnp.where(can_leave, exits @ removed, 1.0)
        rates = off_diagonal(rates + jnp.outer(detours, removed @ rates))
        time_in += jnp.outer(detours, removed @ time_in)
        kept = ~removed
        return (rates * jnp.outer(kept, kept), time_in * kept[:, None]), can_leave

    start = off_diagonal(rates), jnp.eye(size)
    (_, time_in), can_leave = lax.scan(eliminate, start, length=size - 1)
    return jnp.where(can_leave.all(), time_in.sum(0) / time_in.sum(), 0.0)
