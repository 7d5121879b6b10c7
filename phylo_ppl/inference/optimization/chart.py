"""Coordinates in which an optimiser can reach the bounds of a parameter, and leave them again.

On a log scale a rate of zero is infinitely far away, and the gradient vanishes on the way there,
so a search crawls towards it and never comes back. Here the scale is logarithmic above a knee and
linear below it: ``z = log(x + knee)``, and likewise at the upper end of an interval.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phylo_ppl.inference.optimization.surface import Kind

_KNEE = 0.03
# A bound is kept this share of the knee away, where the data are still possible.
_MARGIN = 1e-9
_LARGEST_LOG = 300.0


@dataclass(frozen=True)
class Chart:
    """A map between the optimiser's coordinates z and a `Surface`'s position u."""

    is_real: np.ndarray
    scale: np.ndarray
    """The unit of each real coordinate."""
    lower_knee: np.ndarray
    upper_knee: np.ndarray
    """The knees, as values of exp(u) and exp(-u); 0 where there is no bound."""
    ceiling: np.ndarray
    """A limit on z that is no bound of the parameter, and rises if the likelihood presses on it."""

    @classmethod
    def around(
        cls, kinds: np.ndarray, centre: np.ndarray, scale: np.ndarray, headroom: float = np.inf
    ) -> "Chart":
        """Put the knees well below each coordinate's typical value, and the ceiling above it."""
        is_real, two_sided = kinds == Kind.REAL, kinds >= Kind.INTERVAL
        logs = np.where(two_sided, np.minimum(centre, 0), np.where(is_real, 0, centre))
        ceiling = np.where(kinds == Kind.POSITIVE, centre + headroom, np.inf)
        return cls(is_real, scale, _KNEE * np.exp(logs) * ~is_real, _KNEE * two_sided, ceiling)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest z."""
        with np.errstate(divide="ignore"):
            lowest, highest = np.log(self.lower_knee), -np.log(self.upper_knee)
        return lowest + _MARGIN, np.minimum(highest - _MARGIN, self.ceiling)

    def position(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return u, and its derivative by z."""
        grown = np.exp(np.where(self.is_real, 0, np.minimum(z, _LARGEST_LOG)))
        above, below = grown - self.lower_knee, 1 - self.upper_knee * grown
        position = np.where(self.is_real, z * self.scale, np.log(above / below))
        return position, np.where(self.is_real, self.scale, grown / above + 1 / below - 1)

    def coordinates(self, position: np.ndarray) -> np.ndarray:
        """Return z."""
        grown = np.exp(np.clip(position, -_LARGEST_LOG, _LARGEST_LOG))
        curved = np.log(grown + self.lower_knee) - np.log1p(self.upper_knee * grown)
        return np.clip(np.where(self.is_real, position / self.scale, curved), *self.bounds)

    def is_on_bound(self, z: np.ndarray) -> np.ndarray:
        """Say which coordinates are on a bound."""
        return (z <= self.bounds[0] + _MARGIN) | (z >= self.bounds[1] - _MARGIN)

    def refitted(self, z: np.ndarray, gradient: np.ndarray, pressure: float) -> "Chart":
        """Return this chart, or a better one for a climb that ended here.

        A knee is lowered if the likelihood bends sharply below it, and a ceiling raised if the
        gradient there is above `pressure`.
        """
        height = z - self.bounds[0]
        # At a maximum the gradient is small or points out of bounds, however the chart is scaled.
        cramped = (height < 1e-2) & (np.where(self.is_on_bound(z), gradient, abs(gradient)) > 0.1)
        pressed = (z >= self.ceiling - _MARGIN) & (gradient > pressure)
        if not (cramped | pressed).any():
            return self
        lowered = np.where(cramped, np.clip(height, 1e-6, 1), 1) * self.lower_knee
        rise = np.log(np.maximum(gradient / pressure, 10))
        return replace(self, lower_knee=lowered, ceiling=self.ceiling + pressed * rise)

    def without_ceiling(self) -> "Chart":
        """Return the chart with the parameters' own bounds only."""
        return replace(self, ceiling=np.full_like(self.ceiling, np.inf))
