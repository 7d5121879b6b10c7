"""Ratios of normalizing constants between neighbouring stones, and the error of their product.

The stone of power b has the density ``reference x exp(b w)``, where w is the log of the posterior
over the reference. All that is needed of it are its draws of w, with axes (chains, draws).
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from phylo_ppl.data import DataError


class Bridge(NamedTuple):
    """Meng & Wong's (1996) estimate, which uses the draws of both stones."""

    log_ratio: float
    overlap: float
    """1 if the two distributions are the same, and 0 if they have nothing in common."""
    upper_terms: np.ndarray
    lower_terms: np.ndarray
    """To first order, the error of `log_ratio` is that of the means of these two, added."""

    @classmethod
    def between(cls, upper: np.ndarray, lower: np.ndarray, gap: float) -> "Bridge":
        """Estimate the log of the upper stone's constant over the lower one's."""
        from scipy.optimize import brentq
        from scipy.special import log_expit, logsumexp

        if not np.isfinite(lower).any():
            raise DataError(
                "The data are impossible at every draw from the prior of the discrete sites, so "
                "their marginal likelihood cannot be estimated. Raise num_samples, or give less "
                "prior weight to what the data rule out."
            )
        odds = math.log(upper.size / lower.size)

        def terms(log_ratio: float) -> tuple[np.ndarray, np.ndarray]:
            shift = odds - log_ratio
            return log_expit(-gap * upper - shift), log_expit(gap * lower + shift)

        def imbalance(log_ratio: float) -> float:
            above, below = terms(log_ratio)
            return logsumexp(above) - logsumexp(below)

        # The lowest draws of a vague reference can be astronomically low, and are of no account.
        least, most = gap * min(upper.min(), lower.max()), gap * max(upper.max(), lower.max())
        log_ratio = brentq(imbalance, least - 50, most + 50, maxiter=2000)
        above, below = terms(log_ratio)
        overlap = math.exp(logsumexp(above)) * (1 / upper.size + 1 / lower.size)
        above, below = (np.exp(logs - logsumexp(logs)) * logs.size for logs in (above, below))
        return cls(log_ratio, overlap, -above, below)


class Estimate(NamedTuple):
    """A log normalizing constant with its standard error."""

    value: float
    error: float


def cross(powers: Sequence[float], draws: Sequence[np.ndarray]) -> Estimate:
    """Add up the bridges from power 1 down to 0. The draws at 0 are independent."""
    from scipy.special import chdtri

    total, terms = 0.0, [np.zeros(own.shape) for own in draws]
    for index, (upper, lower) in enumerate(pairwise(powers)):
        bridge = Bridge.between(draws[index], draws[index + 1], upper - lower)
        total += bridge.log_ratio
        terms[index] += bridge.upper_terms
        terms[index + 1] += bridge.lower_terms
    *correlated, independent = terms
    variance = sum(map(_variance_of_mean, correlated))
    # A chain that stays in one mode from stone to stone errs the same way at each of them.
    by_chain = np.sum([own.mean(1) for own in correlated], axis=0)
    if (spare := len(by_chain) - 1) > 0:
        between = by_chain.var(ddof=1) / len(by_chain)
        variance = between if between > variance * chdtri(spare, 0.05) / spare else variance
    return Estimate(total, math.sqrt(variance + independent.var() / independent.size))


def _variance_of_mean(draws: np.ndarray) -> float:
    from arviz_stats.base import array_stats

    if np.ptp(draws) < 1e-9:
        return 0.0
    return float(draws.var() / array_stats.ess(draws, method="mean"))
