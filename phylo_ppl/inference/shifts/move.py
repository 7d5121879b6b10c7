"""One sweep over a set of rate shifts."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from phylo_ppl.data import DataError
from phylo_ppl.distributions import RateShifts
from phylo_ppl.inference.moves import Move, Visit, metropolis, move_for
from phylo_ppl.inference.problem import Trace
from phylo_ppl.inference.shifts.frame import Frame, Shear, Wiring
from phylo_ppl.inference.shifts.nudges import nudge
from phylo_ppl.inference.shifts.proposal import Proposal, sums_out_states
from phylo_ppl.inference.shifts.rounding import Intensities
from phylo_ppl.inference.target import Point, Target
from phylo_ppl.kernels.loops import fold_marked

_ROUNDS = 2
_FEWEST_NUDGES = 3
_WANTED_ACCEPTANCE = 0.4
_PLACES_REMEMBERED = 64


class Tuning(NamedTuple):
    """What a chain's `ShiftMove` carries."""

    shear: Shear
    intensities: Intensities
    share: Array
    """Of the shifts that a partial redraw replaces."""
    num_kept: Array
    """The mean number of shifts that it leaves to the nudges."""
    places: Array
    """Bases from the warm-up, each followed by its level."""


@dataclass(frozen=True)
class ShiftMove(Move):
    """Redraws of all shifts or of many, jumps of the parameters with them, and small changes.

    Each is a Metropolis-Hastings step on the model's own density, so it is exact whatever else
    depends on the shifts. A jump judges new parameters with the shifts summed out. That is what
    carries a chain between modes whose shifts have nothing in common.
    """

    wiring: Wiring
    is_sparse = True

    def start(self, target: Target, point: Point) -> Tuning:
        intensities = Intensities.of(self.wiring.prior(target.trace(point)))
        places = jnp.tile(jnp.append(point.position, 0.0), (_PLACES_REMEMBERED, 1))
        shear = Shear.at(self.wiring, target, point)
        return Tuning(shear, intensities, jnp.ones(()), jnp.zeros(()), places)

    def frame(self, target: Target, point: Point, shear: Shear) -> Frame:
        """Return the coordinates that the move works in."""
        parent = jnp.asarray(self.wiring.prior(target.trace(point)).tree.parent)
        return Frame(self.wiring, target, shear, parent, point.others)

    def step(
        self, key: Array, target: Target, visit: Visit, tuning: Tuning, gain: Array
    ) -> tuple[Visit, Tuning, dict[str, Array]]:
        frame = self.frame(target, visit.point, tuning.shear)
        num_nudges = _FEWEST_NUDGES + (tuning.num_kept / 2).astype(int)

        def one_round(visit: Visit, index: Array) -> tuple[Visit, tuple[Array, Array]]:
            keys = jax.random.split(jax.random.fold_in(key, index))
            visit, *record = _redraw(keys[0], frame, visit, tuning, jump=index == 0)

            def small(turn: Array, visit: Visit) -> Visit:
                return nudge(jax.random.fold_in(keys[1], turn), frame, visit)[0]

            return lax.fori_loop(0, num_nudges, small, visit), (record[0], record[1])

        visit, (chances, places) = lax.scan(one_round, visit, jnp.arange(_ROUNDS))
        partial = chances[1:, 0].mean()
        share = jnp.clip(tuning.share * jnp.exp(gain * (partial - _WANTED_ACCEPTANCE)), 0.02, 1.0)
        num_kept = (1 - share) * (visit.point.others[self.site] > 0).sum()
        # A slot past the end is dropped: ever more often in warm-up, and always after it.
        slot = jax.random.uniform(jax.random.fold_in(key, _ROUNDS)) * _PLACES_REMEMBERED / gain
        slot = jnp.fmin(slot, _PLACES_REMEMBERED).astype(int)
        tuning = tuning._replace(
            share=share,
            num_kept=tuning.num_kept + gain * (num_kept - tuning.num_kept),
            places=tuning.places.at[slot].set(places[-1], mode="drop"),
        )
        return visit, tuning, {"acceptance_rate": partial, "jump_rate": chances[0, 1]}


def _redraw(
    key: Array, frame: Frame, visit: Visit, tuning: Tuning, jump: Array
) -> tuple[Visit, Array, Array]:
    """Redraw shifts. With `jump`, redraw all of them, and then again at other parameters.

    Also return the chances of accepting each, and the place that the chain came from.
    """
    keep_key, level_key, jitter_key, jump_key, key = jax.random.split(key, 5)
    base, shifts = frame.split(visit.point)
    trace = frame.target.trace(visit.point)
    is_collapsed = sums_out_states(frame.wiring, trace)
    jump &= is_collapsed and frame.target.size > 0
    share = jnp.where(jump, 1.0, tuning.share)

    def keep(node: Array, kept: Array) -> Array:
        is_kept = jax.random.uniform(jax.random.fold_in(keep_key, node)) >= share
        return kept.at[node].multiply(is_kept)

    kept = fold_marked(shifts > 0, keep, shifts)
    prior = frame.wiring.prior(frame.target.trace(frame.join(base, kept)))
    intensities = Intensities.of(prior, tuning.intensities)
    log_levels = intensities.log_levels((shifts > 0).sum(), len(shifts) - 1)
    level = jax.random.categorical(level_key, log_levels)
    jitter = jax.random.uniform(jitter_key)
    place = jnp.append(base, level)
    step = _leap(jump_key, tuning.places)
    far_base, far_level = base + step[:-1], level + jnp.round(step[-1]).astype(int)
    jump &= (far_level >= 0) & (far_level < len(log_levels))

    def attempt(turn: Array, carry: tuple[Visit, Array, Array]) -> tuple[Visit, Array, Array]:
        visit, log_drawn, chances = carry
        state_key, draw_key, accept_key = jax.random.split(jax.random.fold_in(key, turn), 3)
        here, own_level = jnp.where(turn, far_base, base), jnp.where(turn, far_level, level)
        proposal = Proposal.at(frame, here, kept, intensities, own_level, share, jitter)
        chain, forced, sums = proposal.sum_out(state_key, None if is_collapsed else shifts)
        drawn = proposal.draw(draw_key, chain, forced, sums)

        def score(index: Array, scores: Array) -> Array:
            ratio = proposal.log_ratio(jnp.where(index, drawn, shifts))
            return scores.at[index].set(ratio - sums.log_total)

        # After the first turn, the current shifts have their score already.
        back, forth = lax.fori_loop(turn, 2, score, jnp.full(2, log_drawn))
        following, chance = metropolis(accept_key, visit, frame.visit(here, drawn), back - forth)
        log_drawn = jnp.where(
            (following.point.others[frame.wiring.site] == drawn).all(), forth, back
        )
        return following, log_drawn, chances.at[turn].set(chance)

    visit, _, chances = lax.fori_loop(0, 1 + jump, attempt, (visit, jnp.zeros(()), jnp.zeros(2)))
    return visit, chances, place


def _leap(key: Array, places: Array) -> Array:
    """Return a step that is as likely as its opposite.

    Half the steps are blind and of any length, to find modes. The others lead from one remembered
    place to another, and so also between the modes that were found (ter Braak and Vrugt 2008).
    """
    count, size = places.shape
    uniform_key, normal_key = jax.random.split(key)
    uniforms = jax.random.uniform(uniform_key, (size + 4,))
    (kind, length, start, end), picks = uniforms[:4], uniforms[4:]
    blind = jax.random.normal(normal_key, (size,)) * (picks * size < 3.5) * 4.0 * 0.1**length
    known = places[(end * count).astype(int)] - places[(start * count).astype(int)]
    return jnp.where(kind < 0.5, blind, known)


@move_for.register
def _shift_move(distribution: RateShifts, site: str, trace: Trace) -> ShiftMove:
    if trace[site]["fn"].shape() != distribution.shape():
        raise DataError(
            f"The site {site!r} holds several sets of shifts. Draw each as a site of its own, "
            "outside any plate."
        )
    return ShiftMove(site, Wiring.find(site, trace))
