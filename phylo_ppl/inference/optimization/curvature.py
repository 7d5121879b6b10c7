"""Standard errors from the curvature at a maximum, and the parameters that have none."""

from typing import NamedTuple

import numpy as np

from phylo_ppl.inference.optimization.climbing import Summit, in_chart
from phylo_ppl.inference.optimization.surface import Surface

ON_BOUND, NOT_IDENTIFIED = "on a bound", "not identified"

_STEP = 1e-4
# A direction is level if ten units of z, a factor of 22,000 in a rate, cost under half a log unit.
_LEVEL = 1e-2
# Real coordinates have no natural unit. This one makes them level if they are collinear to 1e-8.
_CONDITIONAL_ERRORS_A_UNIT = 1e3


class Uncertainty(NamedTuple):
    """For each site, the standard errors of its values, and what is amiss with each or ""."""

    errors: dict[str, np.ndarray]
    notes: dict[str, np.ndarray]


class Curvature(NamedTuple):
    """The observed information at a summit, by its principal directions."""

    summit: Summit
    units: np.ndarray
    is_held: np.ndarray
    """Which coordinates the likelihood presses against a bound."""
    directions: np.ndarray
    """One column for each direction of the free coordinates, in `units`."""
    information: np.ndarray

    @classmethod
    def at(cls, surface: Surface, summit: Summit) -> "Curvature":
        """Take differences of the gradient; the likelihoods' own gradients cannot be derived."""
        chart, z = summit.chart, summit.z
        function = in_chart(surface.value_and_gradient, chart)
        is_held = chart.is_on_bound(z) & (abs(summit.gradient) > 1e-6)
        hessian, units = np.zeros((len(z), len(z))), np.ones(len(z))

        def column(index: int, step: float) -> np.ndarray:
            ends = _either_side(summit, index, step)
            return (function(ends[0])[1] - function(ends[1])[1]) / (ends[1] - ends[0])[index]

        for index in np.flatnonzero(~is_held).tolist():
            hessian[index] = column(index, _STEP)
            if chart.is_real[index] and hessian[index, index] > 0:
                error = hessian[index, index] ** -0.5
                units[index] = error * _CONDITIONAL_ERRORS_A_UNIT
                if not 1e-5 < _STEP / error < 1e-2:
                    hessian[index] = column(index, min(1e-3 * error, 1e-2))
        scaled = (units * (hessian + hessian.T) / 2 * units[:, None])[np.ix_(~is_held, ~is_held)]
        information, vectors = np.linalg.eigh(scaled)
        return cls(summit, units, is_held, np.eye(len(z))[:, ~is_held] @ vectors, information)

    def newton_step(self, surface: Surface) -> Summit:
        """Return a higher summit if there is one. It mends a search on a badly scaled ridge."""
        summit, curved = self.summit, self.information > _LEVEL
        directions = self.units[:, None] * self.directions[:, curved]
        step = directions @ (summit.gradient @ directions / self.information[curved])
        z = np.clip(summit.z + step, *summit.chart.bounds)
        value, gradient = in_chart(surface.value_and_gradient, summit.chart)(z)
        return Summit(value, summit.chart, z, gradient) if value > summit.log_likelihood else summit

    def uncertainty(self, surface: Surface) -> Uncertainty:
        """Carry the covariance over to the model's own sites, by the delta method."""
        chart, curved = self.summit.chart, self.information > _LEVEL
        values = surface.point(self.summit.position).values
        slopes = {name: np.zeros((*value.shape, len(self.units))) for name, value in values.items()}
        for index, unit in enumerate(self.units):
            ends = _either_side(self.summit, index, 1e-7 * min(unit, 10))
            low, high = (surface.point(chart.position(end)[0]).values for end in ends)
            for name, slope in slopes.items():
                change = np.subtract(high[name], low[name], dtype=float)
                slope[..., index] = change * unit / (ends[1] - ends[0])[index]

        errors, notes = {}, {}
        for name, slope in slopes.items():
            along = slope @ self.directions
            whole, free = np.linalg.norm(slope, axis=-1), np.linalg.norm(along, axis=-1)
            is_bound = free < 1e-6 * whole
            is_level = np.linalg.norm(along[..., ~curved], axis=-1) > 0.05 * free
            notes[name] = np.select([is_bound, is_level], [ON_BOUND, NOT_IDENTIFIED], "")
            variance = (along[..., curved] ** 2 / self.information[curved]).sum(-1)
            errors[name] = np.where(is_bound | is_level, np.nan, np.sqrt(variance))
        return Uncertainty(errors, notes)


def _either_side(summit: Summit, index: int, step: float) -> np.ndarray:
    offset = np.eye(len(summit.z))[index] * step
    return np.clip([summit.z - offset, summit.z + offset], *summit.chart.bounds)
