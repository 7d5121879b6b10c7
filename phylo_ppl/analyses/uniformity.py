"""An exact test of whether ranks are uniform (Säilynoja, Bürkner & Vehtari 2022)."""

import bisect

import numpy as np


def _tails(num_ranks: int, num_values: int) -> np.ndarray:
    """Return, for each cut between two values and each count below it, the count's smaller tail."""
    from scipy.stats import binom

    counts, law = np.arange(num_ranks + 1), binom(num_ranks, _cuts(num_values)[:, None])
    return np.minimum(law.cdf(counts), law.sf(counts - 1))


def _cuts(num_values: int) -> np.ndarray:
    return np.arange(1, num_values) / num_values


def _chance_of_leaving(is_inside: np.ndarray) -> float:
    """Return the chance that uniform ranks give, below some cut, a count that is not inside.

    The counts of the values are independent Poisson numbers, given their total.
    """
    from scipy.stats import poisson

    counts, num_values = np.arange(is_inside.shape[1]), len(is_inside) + 1
    total, mean = counts[-1], counts[-1] / num_values
    step, staying, left = poisson.pmf(counts, mean), np.ones(1), 0.0
    for cut, inside in enumerate(is_inside, 1):
        reached = np.convolve(staying, step)[: len(counts)]
        left += (reached * ~inside) @ poisson.pmf(total - counts, mean * (num_values - cut))
        staying = reached * inside
    return min(left / poisson.pmf(total, total), 1.0)


def uniformity_p_values(ranks: np.ndarray, num_values: int) -> np.ndarray:
    """Test whether each column is uniform on 0 to ``num_values - 1``.

    The statistic is the least probable of the counts below each value. So the test sees a bias,
    and intervals that are too narrow or too wide.

    Examples
    --------
    >>> uniformity_p_values(np.array([[0, 0], [1, 0], [0, 0], [1, 0]]), 2).round(3).tolist()
    [1.0, 0.125]
    """
    tails, cuts = _tails(len(ranks), num_values), np.arange(num_values - 1)
    below = (ranks.T[:, :, None] <= cuts).sum(1)
    # Mirror images have equal tails, but for rounding.
    least = tails[cuts, below].min(1) * (1 + 1e-9)
    return np.array([_chance_of_leaving(tails > tail) for tail in least])


def uniform_band(num_ranks: int, num_values: int, level: float) -> np.ndarray:
    """Return the lowest and the highest counts below each cut that pass the test at a level."""
    tails = _tails(num_ranks, num_values)
    candidates = np.unique(tails[tails <= level])
    failing = bisect.bisect(candidates, level, key=lambda tail: _chance_of_leaving(tails > tail))
    passes = tails > np.append(0.0, candidates)[failing]
    return np.array([passes.argmax(1), num_ranks - passes[:, ::-1].argmax(1)])
