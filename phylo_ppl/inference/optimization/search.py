"""The search for the highest point of a likelihood: L-BFGS-B from many starts."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from phylo_ppl.inference.failures import explain_failure
from phylo_ppl.inference.optimization.chart import Chart
from phylo_ppl.inference.optimization.surface import Kind, Surface
from phylo_ppl.inference.parallel import Report, in_threads

AGREEMENT = 0.01
"""Starts agree if their log-likelihoods are this close."""

_STARTS_A_ROUND = 10
_ENOUGH_AGREEING = 4
_MOST_STARTS = 100
_ATTEMPTS = 40
_MOST_RESTARTS = 10
_MOST_EVALUATIONS = 5000
# A gain in log-likelihood below which one step ends a climb.
_ROUGH, _FINE = 1e-7, 1e-12
# Threads gain nothing while Python's share of a step, about 50 microseconds, is the larger.
_SECONDS_WORTH_A_THREAD = 2e-4

type Function = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Summit(NamedTuple):
    """Where a climb ended."""

    log_likelihood: float
    chart: Chart
    z: np.ndarray
    gradient: np.ndarray

    @property
    def position(self) -> np.ndarray:
        """The place on the `Surface`."""
        return self.chart.position(self.z)[0]


def in_chart(function: Function, chart: Chart) -> Function:
    """Return a function of the position as one of z, which is minus infinity where it fails."""

    def of_coordinates(z: np.ndarray) -> tuple[float, np.ndarray]:
        position, slope = chart.position(z)
        value, gradient = function(position)
        if not abs(value) + abs(gradient).sum() < 1e150:
            return -np.inf, np.zeros_like(z)
        return value, gradient * slope

    return of_coordinates


def climb(function: Function, chart: Chart, position: np.ndarray, tolerance: float) -> Summit:
    """Go uphill from a position. The summit is always a point at which `function` was called."""

    def standing_at(chart: Chart, position: np.ndarray) -> Summit:
        z = chart.coordinates(position)
        value, gradient = in_chart(function, chart)(z)
        return Summit(value, chart, z, gradient)

    best = standing_at(chart, position)
    if best.log_likelihood == -np.inf or not len(position):
        return best
    basis = np.eye(len(position))
    for _ in range(_MOST_RESTARTS):
        before, best = best.log_likelihood, _lbfgsb(function, best, basis, tolerance)
        basis = _whitening(function, best)
        chart = best.chart.refitted(best.z, best.gradient)
        slopes = best.gradient @ basis * ~best.chart.is_on_bound(best.z)
        if chart is not best.chart:
            best = standing_at(chart, best.position)
        elif abs(slopes).max() < 100 * tolerance**0.5 or best.log_likelihood < before + tolerance:
            break
    return best


def _lbfgsb(function: Function, start: Summit, basis: np.ndarray, tolerance: float) -> Summit:
    """Run the optimiser once, in steps along the columns of `basis`."""
    from scipy.optimize import Bounds, minimize

    best, of_coordinates = start, in_chart(function, start.chart)
    origin = start.z * start.chart.is_real
    first = start.z - origin

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        z = origin + basis @ steps
        is_first = best is start and np.array_equal(steps, first)
        value, gradient = (start.log_likelihood, start.gradient) if is_first else of_coordinates(z)
        if value > best.log_likelihood:
            best = Summit(value, start.chart, z, gradient)
        # The line search backs off from a finite cliff, but takes an infinite one for the end.
        return (-value if value > -np.inf else 10 - best.log_likelihood), -gradient @ basis

    options = {
        "ftol": tolerance / np.clip(abs(start.log_likelihood), 1, 1e4),
        "gtol": tolerance**0.5,
        "maxcor": int(np.clip(len(first), 10, 30)),
        "maxls": 40,
        "maxfun": _MOST_EVALUATIONS,
    }
    bounds = Bounds(*start.chart.bounds)
    minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best


def _whitening(function: Function, summit: Summit) -> np.ndarray:
    """Return steps of one standard error among the real coordinates, which may have any unit."""
    basis, real = np.eye(len(summit.z)), np.flatnonzero(summit.chart.is_real)
    if not len(real):
        return basis
    of_coordinates, steps = in_chart(function, summit.chart), 1e-5 * (1 + abs(summit.z))
    hessian = np.array(
        [
            (summit.gradient - of_coordinates(summit.z + steps * basis[i])[1]) / steps[i]
            for i in real
        ]
    )[:, real]
    units = np.where(np.diag(hessian) > 0, np.diag(hessian), 1) ** -0.5
    bends, directions = np.linalg.eigh(units * (hessian + hessian.T) / 2 * units[:, None])
    basis[np.ix_(real, real)] = units[:, None] * directions / np.maximum(abs(bends), 1e-8) ** 0.5
    return basis


@dataclass(frozen=True)
class Search:
    """A surface, and the region of it in which to start."""

    surface: Surface
    centre: np.ndarray
    spread: np.ndarray
    seconds_a_step: float

    @classmethod
    def over(cls, surface: Surface) -> "Search":
        """Start where the prior has its weight, unless the data ask for quite another scale."""
        centre, spread = _prior_region(surface)
        surface.check_no_hyperparameters(surface.value_and_gradient(centre + spread / 7)[1])
        began = time.perf_counter()
        height = surface.value_and_gradient(centre)[0]
        seconds = time.perf_counter() - began
        return cls(surface, _rescaled(surface, centre, height), spread, seconds)

    def run(self, num_starts: int | None, seed: int, bar: tqdm) -> tuple[Summit, np.ndarray]:
        """Return the best summit, and the log-likelihood that each start reached."""
        chart = Chart.around(self.surface.kinds, self.centre, self.spread)
        function = self.surface.value_and_gradient

        def from_start(start: int, report: Report) -> Summit:
            generator = np.random.default_rng([seed, start])
            for attempt in range(_ATTEMPTS):
                width = 0 if start == attempt == 0 else 1 + attempt / 10
                position = self.centre + width * self.spread * generator.normal(
                    size=chart.scale.size
                )
                summit = climb(function, chart, position, _ROUGH)
                if summit.log_likelihood > -np.inf:
                    report(1)
                    return summit
            raise explain_failure(self.surface.problem, self.surface.point(self.centre).values)

        summits: list[Summit] = []
        while count := _starts_to_add(summits, num_starts):
            starts = range(len(summits), len(summits) + count)
            bar.total = starts.stop
            if self.seconds_a_step > _SECONDS_WORTH_A_THREAD:
                summits += in_threads(from_start, starts, bar)
            else:
                summits += [from_start(start, bar.update) for start in starts]
        heights = np.array([summit.log_likelihood for summit in summits])
        best = summits[heights.argmax()]
        best = climb(function, best.chart, best.position, _FINE)
        heights[heights.argmax()] = best.log_likelihood
        return best, heights


def _starts_to_add(summits: list[Summit], num_starts: int | None) -> int:
    if num_starts is not None:
        return num_starts - len(summits)
    heights = np.array([summit.log_likelihood for summit in summits])
    agreeing = np.sum(heights >= heights.max(initial=-np.inf) - AGREEMENT)
    return 0 if agreeing >= _ENOUGH_AGREEING or len(summits) >= _MOST_STARTS else _STARTS_A_ROUND


def _prior_region(surface: Surface) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode of the prior in unconstrained space, and its width there."""

    def prior(position: np.ndarray) -> tuple[float, np.ndarray]:
        point = surface.point(position)
        return float(point.log_prior), point.prior_gradient

    size = len(surface.kinds)
    plain = Chart.around(np.full(size, Kind.REAL), np.zeros(size), np.ones(size))
    centre = climb(prior, plain, np.zeros(size), _FINE).position
    is_real = surface.kinds == Kind.REAL
    centre = np.where(is_real, centre, np.clip(centre, -50, 50))
    steps = np.diag(1e-3 * np.where(is_real, 1 + abs(centre), 1))
    slopes = prior(centre)[1]
    bends = [(slopes - prior(centre + step)[1])[i] / step[i] for i, step in enumerate(steps)]
    spread = np.array([bend**-0.5 if 0 < bend < np.inf else 1.0 for bend in bends])
    return centre, np.where(is_real, spread, np.clip(spread, 1.5, 2.0))


def _rescaled(surface: Surface, centre: np.ndarray, height: float) -> np.ndarray:
    """Scale all rates together by powers of ten, and keep the result if it fits far better."""
    tenfold = np.log(10) * np.isin(surface.kinds, [Kind.POSITIVE, Kind.INTERVAL])
    best, to_beat = centre, height + 5 if np.isfinite(height) else -np.inf
    # Rates that are far too high leave the likelihood level, so the way down crosses a plain.
    for step, allowed_loss in ((-tenfold, 2.0), (tenfold * (surface.kinds == Kind.POSITIVE), 0.0)):
        previous = height
        for power in range(1, 13 if step.any() and best is centre else 0):
            value = surface.value_and_gradient(centre + power * step)[0]
            if value > to_beat:
                best, to_beat = centre + power * step, value
            if value <= previous - allowed_loss and np.isfinite(previous):
                break
            previous = value
    return best
