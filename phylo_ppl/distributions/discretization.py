"""A continuous distribution of rates, cut into classes of equal probability."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special
from scipy.special import gammainc, gammaincinv, gammaln, ndtri

from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import DataError, check_choice, check_count
from phylo_ppl.distributions.interpolation import interpolated


def discretize(distribution: dist.Distribution, num_classes: int, method: str = "median") -> Array:
    """Return one value for each of `num_classes` equally probable bins, ascending, on a last axis.

    Parameters
    ----------
    distribution : numpyro.distributions.Distribution
        For medians, a gamma or any distribution with an `icdf`. For means, a gamma, exponential
        or lognormal. The result is differentiable in its parameters.
    num_classes : int
    method : {"median", "mean"}
        Medians are RevBayes' `fnDiscretizeDistribution`, and are not rescaled. Means are Yang's
        (1994) classes, and average to the distribution's mean.

    Examples
    --------
    >>> np.round(np.asarray(discretize(dist.Gamma(0.5, 0.5), 4, "mean")), 4).tolist()
    [0.0334, 0.2519, 0.8203, 2.8944]
    """
    check_choice("method", method, ("median", "mean"))
    check_count("num_classes", num_classes, 1)
    middles = (np.arange(num_classes) + 0.5) / num_classes
    edges = np.arange(1, num_classes) / num_classes
    if isinstance(distribution, dist.Exponential):
        distribution = dist.Gamma(1.0, distribution.rate)

    if isinstance(distribution, dist.Gamma):
        shape = jnp.asarray(distribution.concentration, float)
        return (
            _gamma_of_mean_one(shape, num_classes, method) * (shape / distribution.rate)[..., None]
        )
    if isinstance(distribution, dist.LogNormal):
        loc, scale = _with_class_axis(distribution.loc, distribution.scale)
        if method == "median":
            return jnp.exp(loc + scale * ndtri(middles))
        # The share of the mean that lies below each inner edge.
        shares = jnp.diff(special.ndtr(ndtri(edges) - scale), prepend=0.0, append=1.0)
        return shares * num_classes * jnp.exp(loc + scale**2 / 2)
    if method == "mean":
        raise DataError(
            f"Bin means are known for Gamma, Exponential and LogNormal, not for "
            f'{type(distribution).__name__}. Use method="median".'
        )
    levels = middles.reshape(-1, *[1] * len(distribution.batch_shape))
    return jnp.moveaxis(distribution.icdf(levels), 0, -1)


def _with_class_axis(*parameters: Array) -> list[Array]:
    return [jnp.asarray(parameter, float)[..., None] for parameter in parameters]


def lognormal_classes(median: Array, sd: Array, num_classes: int) -> Array:
    """Return the bin medians of a lognormal whose logarithm has the standard deviation `sd`."""
    return discretize(dist.LogNormal(jnp.log(jnp.asarray(median)), jnp.asarray(sd)), num_classes)


def gamma_classes(shape: Array, num_classes: int) -> Array:
    """Return the bin means of a gamma distribution of mean 1, as multipliers of a rate."""
    return discretize(dist.Gamma(jnp.asarray(shape), jnp.asarray(shape)), num_classes, "mean")


def _gamma_of_mean_one(shape: Array, num_classes: int, method: str) -> Array:
    logs = _steady_gamma_logs(num_classes, method)(shape) / _steadying(shape[..., None])
    return jnp.exp(logs) if method == "median" else num_classes * jax.nn.softmax(logs)


def _steadying(shape: Array) -> Array:
    """Return the factor that gives a class's logarithm a limit for tiny and for huge shapes."""
    return shape / (1 + shape) ** 0.5


@functools.cache
def _steady_gamma_logs(num_classes: int, method: str) -> Callable[[Array], Array]:
    def exact(shape: np.ndarray) -> np.ndarray:
        levels = (np.arange(num_classes) + (0.5 if method == "median" else 1)) / num_classes
        # P(X < x) is x^shape / Gamma(shape + 1) where x is too small for a float.
        log_tiny = (np.log(levels) + gammaln(shape + 1)) / shape
        is_tiny, quantiles = log_tiny < -500, gammaincinv(shape, levels)
        if method == "median":
            values, logs = quantiles / shape, log_tiny - np.log(shape)
        else:
            values = num_classes * np.diff(gammainc(shape + 1, quantiles), prepend=0)
            logs = np.log(num_classes) + (shape + 1) * log_tiny - gammaln(shape + 2)
        return np.log(values, out=logs, where=~is_tiny) * _steadying(shape)

    return interpolated(exact, 1e-4, 1e5)
