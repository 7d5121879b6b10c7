"""A symmetric Dirichlet distribution of state frequencies, cut into equally likely classes."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from scipy.special import betaincinv

from phylo_ppl.data.arrays import Array, is_traced
from phylo_ppl.data.errors import DataError, check_count
from phylo_ppl.distributions.checks import as_floats
from phylo_ppl.distributions.interpolation import interpolated


def frequency_classes(concentration: Array, num_states: int, num_classes: int = 5) -> Array:
    """Return frequencies with axes (classes, states), for states whose labels are arbitrary.

    For two states these are the bin medians of a symmetric beta distribution, as in MrBayes.
    With more, each state in turn is favoured over the others by ``num_classes // 2`` amounts. The
    squares of those are the bin medians of the beta distribution that gives the frequencies the
    Dirichlet's covariance. Concentrations below 0.02 count as 0.02.

    Examples
    --------
    >>> np.round(frequency_classes(1.0, 2)[:, 0], 6).tolist()
    [0.1, 0.3, 0.5, 0.7, 0.9]
    """
    check_count("num_classes", num_classes, 2)
    concentration = as_floats(concentration)
    if concentration.ndim or not (is_traced(concentration) or concentration > 0):
        raise DataError(f"concentration={concentration} must be one number above 0.")
    backend = jnp if is_traced(concentration) else np
    count = num_classes // 2
    levels = (np.arange(count) + 0.5) / count
    if num_states == 2:
        levels = 1 - (2 * np.arange(count)[::-1] + 1) / num_classes
    decay = backend.exp(_log_decay(num_states, tuple(levels))(concentration))[:, None]
    lead = backend.sqrt(-backend.expm1(-decay))
    each = (backend.exp(-decay) / (1 + lead) / num_states) + lead * np.eye(num_states)[:, None]
    if num_states > 2:
        return each.reshape(-1, num_states)
    return backend.concatenate([each[1, ::-1], np.full((num_classes % 2, 2), 0.5), each[0]])


@functools.cache
def _log_decay(num_states: int, levels: tuple[float, ...]) -> Callable[[Array], Array]:
    """Return log(-log(1 - lead^2)) by the concentration, which is nearly straight at both ends."""

    def exact(concentration: np.ndarray) -> np.ndarray:
        shapes = (num_states - 1) / 2, (num_states - 1) * num_states * concentration / 2
        square, rest = betaincinv(*shapes, levels), betaincinv(*shapes[::-1], 1 - np.array(levels))
        return np.log(-np.where(square < 0.5, np.log1p(-np.minimum(square, 0.5)), np.log(rest)))

    # Beyond these concentrations the classes have all but reached the corners, or the centre.
    return interpolated(exact, 0.02, 1e12)
