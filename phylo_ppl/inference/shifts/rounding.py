"""A prior over shifts, approximated by rate classes and by branches that shift independently."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from phylo_ppl.distributions import RateShifts
from phylo_ppl.distributions.shifts import log_binomial, log_prob_or_nothing

NUM_CLASSES = 32

# Classes lie on the even part. The coarse ends are for vague priors, such as Gamma(0.01, 0.01).
_EVEN = np.linspace(-36.0, 15.0, 511)
_LOG_RATES = np.r_[
    np.geomspace(-700, _EVEN[0], 24)[:-1], _EVEN, np.geomspace(_EVEN[-1], 300, 24)[1:]
]
_WIDTHS = np.diff(_LOG_RATES)
_MIDDLES = (_LOG_RATES[1:] + _LOG_RATES[:-1]) / 2
_EXPECTED_COUNTS = np.r_[0.001, 0.01, 0.04, (0.3 * np.arange(1, 62) ** 1.05) ** 2]
_MOST_COUNTS_FITTED = 255


class Cells(NamedTuple):
    """The rates of shifts, cut into cells. Cell d stands for class d, from 1."""

    edges: Array
    """In the logarithm of the rate."""
    masses: Array
    rates: Array
    """Of the classes, with 1 for class 0."""
    cumulative: Array
    """The distribution function at `_LOG_RATES`, between which it is linear."""

    @classmethod
    def of(cls, prior: RateShifts, jitter: Array) -> "Cells":
        """Cut the prior, at places that a number between 0 and 1 moves by up to one cell."""
        log_mass = log_prob_or_nothing(prior.rate, np.exp(_MIDDLES)) + _MIDDLES
        log_mass = jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf)
        mass = jnp.nan_to_num(jnp.exp(log_mass - log_mass.max()))
        # Rounding costs in proportion to a clade's changes, which grow with its rate, times the
        # square of the cell's width. Widths that go as a cube root make the total least.
        need = jnp.cbrt(mass * np.exp(np.minimum(_MIDDLES, 2.0)))
        need *= (_EVEN[0] < _MIDDLES) & (_EVEN[-1] > _MIDDLES)
        levels = (np.arange(2 * NUM_CLASSES - 1) / 2 + jitter - 0.5) / (NUM_CLASSES - 1)
        places = _interpolate(jnp.clip(levels, 1e-3, 1 - 1e-3), _cumulate(need), _LOG_RATES)
        edges = places[::2].at[0].set(_LOG_RATES[0]).at[-1].set(_LOG_RATES[-1])
        cumulative = _cumulate(mass * _WIDTHS + 1e-11)
        masses = jnp.diff(_interpolate(edges, _LOG_RATES, cumulative))
        return cls(edges, masses, jnp.append(1.0, jnp.exp(places[1::2])), cumulative)

    def options(self, shifts: Array) -> Array:
        """Return the cell of each shift, and 0 where there is none."""
        return (shifts[:, None] > jnp.exp(self.edges[:-1]).at[0].set(0.0)).sum(1)

    def draw(self, key: Array, option: Array) -> Array:
        """Draw a rate within a cell."""
        lowest = _interpolate(self.edges[option - 1], _LOG_RATES, self.cumulative)
        level = lowest + jax.random.uniform(key) * self.masses[option - 1]
        return jnp.exp(_interpolate(level, self.cumulative, _LOG_RATES))

    def log_density(self, rate: Array) -> Array:
        """Return the log density of a rate that is drawn from a cell of random choice."""
        row = (jnp.log(rate) > _LOG_RATES).sum() - 1
        mass = (self.cumulative[row + 1] - self.cumulative[row]) / jnp.asarray(_WIDTHS)[row]
        return jnp.where((row >= 0) & (row < len(_MIDDLES)), jnp.log(mass / rate), -jnp.inf)


def _cumulate(mass: Array) -> Array:
    sums = lax.scan(lambda total, term: (total + term,) * 2, jnp.zeros(()), mass)[1]
    return jnp.append(0.0, sums / sums[-1])


def _interpolate(x: Array, known: Array | np.ndarray, values: Array | np.ndarray) -> Array:
    known, values = jnp.asarray(known), jnp.asarray(values)
    row = jnp.clip((x[..., None] > known).sum(-1) - 1, 0, len(known) - 2)
    share = jnp.nan_to_num((x - known[row]) / (known[row + 1] - known[row]))
    return values[row] + share * (values[row + 1] - values[row])


class Intensities(NamedTuple):
    """A mixture of binomial distributions that is close to the prior on the number of shifts.

    Given its component, the *level*, branches shift independently.
    """

    fitted: Array
    """The log probabilities of the counts that it was fitted to."""
    log_weights: Array

    @classmethod
    def of(cls, prior: RateShifts, known: "Intensities | None" = None) -> "Intensities":
        """Fit the mixture by EM, unless `known` is for the same prior."""
        num_branches = prior.tree.num_nodes - 1
        wanted = prior.log_count_probs(min(num_branches, _MOST_COUNTS_FITTED))

        def fit() -> Intensities:
            counts = jnp.arange(len(wanted))[:, None]
            terms = jnp.exp(log_binomial(num_branches, counts) + _log_terms(counts, num_branches))

            def improve(_: Array, weights: Array) -> Array:
                return weights * ((jnp.exp(wanted) / (terms @ weights + 1e-300)) @ terms)

            weights = lax.fori_loop(0, 50, improve, jnp.ones(len(_EXPECTED_COUNTS)))
            return cls(wanted, jnp.log(weights + 1e-300))

        if known is None:
            return fit()
        return lax.cond((known.fitted == wanted).all(), lambda: known, fit)

    def log_levels(self, count: Array, num_branches: int) -> Array:
        """Return the log probability of each level, given the number of shifts."""
        return jax.nn.log_softmax(self.log_weights + _log_terms(count, num_branches))


def odds_of(level: Array, num_branches: int) -> Array:
    """Return a branch's odds of a shift at a level."""
    return jnp.asarray(_EXPECTED_COUNTS)[level] / num_branches


def _log_terms(count: Array, num_branches: int) -> Array:
    odds = _EXPECTED_COUNTS / num_branches
    return count * np.log(odds) - num_branches * np.log1p(odds)
