"""A continuous distribution of rates, cut into classes of equal probability."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy import special
from scipy.special import ndtri

from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import DataError, check_choice

# Below this log x, the leading term of the gamma distribution function is exact to rounding.
_TINY_LOG = -40.0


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
    if not isinstance(num_classes, int | np.integer) or num_classes < 1:
        raise DataError(f"num_classes={num_classes!r} must be a whole number above 0.")
    middles = (np.arange(num_classes) + 0.5) / num_classes
    edges = np.arange(1, num_classes) / num_classes
    if isinstance(distribution, dist.Exponential):
        distribution = dist.Gamma(1.0, distribution.rate)

    # `below` is the share of the mean that lies below each inner edge.
    if isinstance(distribution, dist.Gamma):
        shape, rate = _with_class_axis(distribution.concentration, distribution.rate)
        if method == "median":
            return jnp.exp(_log_gamma_quantile(shape, middles)) / rate
        below = special.gammainc(shape + 1, jnp.exp(_log_gamma_quantile(shape, edges)))
    elif isinstance(distribution, dist.LogNormal):
        loc, scale = _with_class_axis(distribution.loc, distribution.scale)
        if method == "median":
            return jnp.exp(loc + scale * ndtri(middles))
        below = special.ndtr(ndtri(edges) - scale)
    elif method == "median":
        levels = middles.reshape(-1, *[1] * len(distribution.batch_shape))
        return jnp.moveaxis(distribution.icdf(levels), 0, -1)
    else:
        raise DataError(
            f"Bin means are known for Gamma, Exponential and LogNormal, not for "
            f'{type(distribution).__name__}. Use method="median".'
        )
    shares = jnp.diff(below, prepend=0.0, append=1.0)
    return shares * num_classes * jnp.asarray(distribution.mean)[..., None]


def _with_class_axis(*parameters: Array) -> list[Array]:
    return [jnp.asarray(parameter, float)[..., None] for parameter in parameters]


def lognormal_classes(median: Array, sd: Array, num_classes: int) -> Array:
    """Return the bin medians of a lognormal whose logarithm has the standard deviation `sd`."""
    return discretize(dist.LogNormal(jnp.log(jnp.asarray(median)), jnp.asarray(sd)), num_classes)


def gamma_classes(shape: Array, num_classes: int) -> Array:
    """Return the bin means of a gamma distribution of mean 1, as multipliers of a rate."""
    return discretize(dist.Gamma(jnp.asarray(shape), jnp.asarray(shape)), num_classes, "mean")


@jax.custom_jvp
@jax.jit
def _log_gamma_quantile(shape: Array, level: Array) -> Array:
    """Invert the gamma distribution function, which NumPyro leaves to TensorFlow Probability."""
    # P(X < x) <= x^shape / Gamma(shape + 1), so this start lies below the root. The log of the
    # distribution function is concave in log x, so Newton's steps then rise to it.
    lowest = (jnp.log(level) + special.gammaln(shape + 1)) / shape
    # Wilson and Hilferty's approximation saves many steps for large shapes.
    cube_root = 1 - 1 / (9 * shape) + special.ndtri(level) / (3 * jnp.sqrt(shape))
    start = jnp.fmax(lowest, jnp.log(shape * cube_root**3))

    def newton(_: Array, log_x: Array) -> Array:
        below = special.gammainc(shape, jnp.exp(log_x))
        return log_x - jnp.log(below / level) * below / _density_of_log(shape, log_x)

    return jnp.where(lowest < _TINY_LOG, lowest, lax.fori_loop(0, 8, newton, start))


def _density_of_log(shape: Array, log_x: Array) -> Array:
    return jnp.exp(shape * log_x - jnp.exp(log_x) - special.gammaln(shape))


@_log_gamma_quantile.defjvp
def _quantile_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    shape, level = primals
    log_x = _log_gamma_quantile(shape, level)
    safe = jnp.maximum(log_x, _TINY_LOG)
    slope = jnp.where(
        log_x < _TINY_LOG,
        (special.digamma(shape + 1) - log_x) / shape,
        -lax.igamma_grad_a(*jnp.broadcast_arrays(shape, jnp.exp(safe)))
        / _density_of_log(shape, safe),
    )
    return log_x, slope * tangents[0]
