"""The density of each tip of a Markov chain given all the other tips."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phylo_ppl.kernels.process import Process, log_likelihood


def has_data(tips: Array) -> Array:
    """Mark the tips whose row tells some states from others."""
    return (tips != tips[..., :1]).any(-1)


@jax.jit(static_argnames="batch_shape")
def tip_log_densities(process: Process, tips: Array, batch_shape: tuple[int, ...]) -> Array:
    """Return log P(tip | other tips), with axes (..., tips); NaN for a tip without data.

    The likelihood is linear in a tip's row. So the derivatives by that row, which the root-to-tip
    pass gives for all tips at once, add up to the likelihood with the tip missing.
    """
    tips = jnp.broadcast_to(tips, np.broadcast_shapes((*batch_shape, 1, 1), tips.shape))
    totals, pull_back = jax.vjp(lambda rows: log_likelihood(process, rows), tips)
    logs = -jnp.log(pull_back(jnp.ones_like(totals))[0].sum(-1))
    logs = jnp.where(totals[..., None] > -jnp.inf, logs, -jnp.inf)
    return jnp.where(has_data(tips), logs, jnp.nan)
