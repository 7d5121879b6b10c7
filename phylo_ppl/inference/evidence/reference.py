"""A normalized stand-in for a posterior over one unconstrained vector."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from phylo_ppl.data.arrays import Array

_NUM_CENTRES = 128
_MOST_FOR_MIXTURE = 20
_MOST_FOR_CORRELATIONS = 100
_NARROWEST = 0.5


class Mixture(NamedTuple):
    """Normal distributions around some of a posterior's draws, with its mean and covariance.

    They follow a curved ridge or a second mode. In many dimensions there is just one.
    """

    centres: Array
    scale: Array
    """A square root of each one's covariance; a vector if that is diagonal."""
    inverse_scale: Array
    log_constant: Array

    @classmethod
    def fitted(cls, draws: np.ndarray) -> "Mixture":
        """Fit draws with axes (draws, coordinates). The shapes depend on the coordinates only."""
        size, mean = draws.shape[1], draws.mean(0)
        chosen = draws[cls.chosen(*draws.shape)]
        width = 1.0
        if len(chosen) > 1:
            width = max(_NARROWEST, _NUM_CENTRES ** (-1 / (size + 4)))
        centres = mean + math.sqrt(1 - width**2) * (chosen - chosen.mean(0))
        errors = np.where(draws.std(0) > 0, draws.std(0), 1.0)
        scale = width * errors
        inverse, log_volume = 1 / scale, np.log(scale).sum()
        if size <= _MOST_FOR_CORRELATIONS:
            standard = (draws - mean) / errors
            # A little of the identity keeps few or repeated draws from making this singular.
            floor = 0.1 if len(draws) < 5 * size else 1e-9
            root = np.linalg.cholesky(standard.T @ standard / len(draws) + floor * np.eye(size))
            scale = scale[:, None] * root
            inverse, log_volume = np.linalg.inv(scale), np.log(np.diag(scale)).sum()
        constant = -log_volume - size * math.log(2 * math.pi) / 2 - math.log(len(centres))
        return cls(centres, scale, inverse, np.asarray(constant))

    @staticmethod
    def chosen(num_draws: int, size: int) -> np.ndarray:
        """Return the draws that the centres come from."""
        count = _NUM_CENTRES if size <= _MOST_FOR_MIXTURE else 1
        return np.arange(count) * num_draws // count

    def log_density(self, position: Array, log_factors: Array | float = 0.0) -> Array:
        """Return the log density, with each component multiplied by a factor of its own."""
        gaps = _transform(self.inverse_scale, position - self.centres)
        return logsumexp(log_factors - (gaps**2).sum(1) / 2) + self.log_constant

    def draw(self, key: Array) -> tuple[Array, Array]:
        """Return a position and its component."""
        component_key, noise_key = jax.random.split(key)
        component = (jax.random.uniform(component_key) * len(self.centres)).astype(int)
        noise = jax.random.normal(noise_key, self.centres.shape[1:])
        return jnp.asarray(self.centres)[component] + _transform(self.scale, noise), component


def _transform(scale: Array, vectors: Array) -> Array:
    return vectors * scale if scale.ndim == 1 else (vectors[..., None, :] * scale).sum(-1)
