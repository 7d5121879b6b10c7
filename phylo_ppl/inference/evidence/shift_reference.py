"""A reference for a local clock that is close enough to its posterior to need no stones between.

Given the other parameters, the sampler's own proposal for a whole set of shifts is normalized, and
nearly exact. So only those parameters, and the proposal's level, are fitted to draws.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from phylo_ppl.inference.chains import Density
from phylo_ppl.inference.evidence.reference import Mixture
from phylo_ppl.inference.shifts.move import ShiftMove, Tuning
from phylo_ppl.inference.shifts.proposal import Proposal, sums_out_states
from phylo_ppl.inference.target import Point


class _Fitted(NamedTuple):
    tuning: Tuning
    mixture: Mixture
    log_levels: Array
    """The distribution of the level in each component of the mixture."""


@dataclass(frozen=True)
class ShiftReference:
    """It stands in for the posterior of a model whose one discrete site is a trait's shifts."""

    density: Density
    fitted: _Fitted

    @staticmethod
    def suits(density: Density) -> bool:
        """Say whether a model is of that kind."""
        if len(density.moves) != 1 or not isinstance(move := density.moves[0], ShiftMove):
            return False
        return density.problem.inspect(lambda trace: sums_out_states(move.wiring, trace))

    @classmethod
    def of(cls, density: Density, tuning: Tuning, points: Iterable[Point]) -> "ShiftReference":
        """Fit the reference to draws from the posterior."""
        parts = [_base_and_levels(density, density.problem.arrays, tuning, at) for at in points]
        bases, log_levels = map(np.array, zip(*parts, strict=True))
        chosen = log_levels[Mixture.chosen(*bases.shape)]
        overall = np.logaddexp.reduce(log_levels, axis=0) - np.log(len(bases))
        mixed = np.logaddexp(chosen, overall) - np.log(2)
        return cls(density, _Fitted(tuning, Mixture.fitted(bases), mixed))

    def log_weight(self, point: Point, seed: int, is_redrawn: bool) -> float:
        """Return the log of the posterior over the reference: at a point, or at a new draw."""
        arrays = self.density.problem.arrays
        return float(_log_weight(self.density, arrays, self.fitted, point, seed, is_redrawn))


def _move(density: Density) -> ShiftMove:
    (move,) = density.moves
    assert isinstance(move, ShiftMove)
    return move


@jax.jit(static_argnums=0)
def _base_and_levels(
    density: Density, arrays: list[Array], tuning: Tuning, point: Point
) -> tuple[Array, Array]:
    base, shifts = _move(density).frame(density.target(arrays), point, tuning.shear).split(point)
    return base, tuning.intensities.log_levels((shifts > 0).sum(), len(shifts) - 1)


@jax.jit(static_argnums=0)
def _log_weight(
    density: Density,
    arrays: list[Array],
    fitted: _Fitted,
    point: Point,
    seed: int,
    is_redrawn: bool,
) -> Array:
    base_key, level_key, jitter_key, draw_key = jax.random.split(jax.random.key(seed), 4)
    tuning = fitted.tuning
    frame = _move(density).frame(density.target(arrays), point, tuning.shear)
    own_base, own_levels = _base_and_levels(density, arrays, tuning, point)
    new_base, component = fitted.mixture.draw(base_key)
    base = jnp.where(is_redrawn, new_base, own_base)
    log_levels = jnp.where(is_redrawn, fitted.log_levels[component], own_levels)
    level = jax.random.categorical(level_key, log_levels)

    shifts = point.others[frame.wiring.site]
    none, jitter = jnp.zeros_like(shifts), jax.random.uniform(jitter_key)
    proposal = Proposal.at(frame, base, none, tuning.intensities, level, jnp.ones(()), jitter)
    chain, forced, sums = proposal.sum_out(draw_key, None)
    shifts = lax.cond(
        is_redrawn, lambda: proposal.draw(draw_key, chain, forced, sums), lambda: shifts
    )
    log_reference = proposal.log_ratio(shifts) - sums.log_total
    log_reference += fitted.mixture.log_density(base, fitted.log_levels[:, level])
    return -frame.visit(base, shifts).potential - log_reference
