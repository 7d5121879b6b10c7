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
from phylo_ppl.inference.shifts.scouts import MOST_PARAMETERS, NUM_SCOUTS, Scouts, blind_jump
from phylo_ppl.inference.target import Point, Target
from phylo_ppl.kernels.loops import fold_marked

_ROUNDS = 2
_FEWEST_NUDGES = 3
_WANTED_ACCEPTANCE = 0.4
_MOST_SCOUTS_A_SWEEP = 14


class Tuning(NamedTuple):
    """What a chain's `ShiftMove` carries."""

    shear: Shear
    intensities: Intensities
    share: Array
    """Of the shifts that a partial redraw replaces."""
    num_kept: Array
    """The mean number of shifts that it leaves to the nudges."""
    scouts: Scouts | None
    """None where jumps are impossible, or have too many coordinates for a mixture to fit."""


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
        trace = target.trace(point)
        has_scouts = sums_out_states(self.wiring, trace) and 0 < target.size <= MOST_PARAMETERS
        return Tuning(
            Shear.at(self.wiring, target, point),
            Intensities.of(self.wiring.prior(trace)),
            jnp.ones(()),
            jnp.zeros(()),
            Scouts.none_yet(target.size + 1) if has_scouts else None,
        )

    def frame(self, target: Target, point: Point, shear: Shear) -> Frame:
        """Return the coordinates that the move works in."""
        parent = jnp.asarray(self.wiring.prior(target.trace(point)).tree.parent)
        return Frame(self.wiring, target, shear, parent, point.others)

    def step(
        self, key: Array, target: Target, visit: Visit, tuning: Tuning, gain: Array
    ) -> tuple[Visit, Tuning, dict[str, Array]]:
        frame = self.frame(target, visit.point, tuning.shear)
        num_nudges = _FEWEST_NUDGES + (tuning.num_kept / 2).astype(int)

        def one_round(carry: tuple[Visit, Tuning], index: Array) -> tuple[tuple, Array]:
            keys = jax.random.split(jax.random.fold_in(key, index))
            visit, tuning, chances = _redraw(keys[0], frame, *carry, index == 0, gain)

            def small(turn: Array, visit: Visit) -> Visit:
                return nudge(jax.random.fold_in(keys[1], turn), frame, visit)[0]

            return (lax.fori_loop(0, num_nudges, small, visit), tuning), chances

        (visit, tuning), chances = lax.scan(one_round, (visit, tuning), jnp.arange(_ROUNDS))
        partial = chances[1:, 0].mean()
        share = jnp.clip(tuning.share * jnp.exp(gain * (partial - _WANTED_ACCEPTANCE)), 0.02, 1.0)
        num_kept = (1 - share) * (visit.point.others[self.site] > 0).sum()
        num_kept = tuning.num_kept + gain * (num_kept - tuning.num_kept)
        stats = {"acceptance_rate": partial, "jump_rate": chances[0, 1]}
        return visit, tuning._replace(share=share, num_kept=num_kept), stats


def _redraw(
    key: Array, frame: Frame, visit: Visit, tuning: Tuning, jump: Array, gain: Array
) -> tuple[Visit, Tuning, Array]:
    """Redraw shifts. With `jump`, redraw all of them, and then again at other parameters.

    Also return the chances of accepting each. The scouts take their steps in the same loop, so
    that the passes over the tree are compiled once.
    """
    keep_key, level_key, jump_key, scout_key, follow_key, key = jax.random.split(key, 6)
    jitter, dither, cursor = jax.random.uniform(jax.random.fold_in(level_key, 0), (3,))
    base, shifts = frame.split(visit.point)
    is_collapsed = sums_out_states(frame.wiring, frame.target.trace(visit.point))
    jump &= is_collapsed and frame.target.size > 0
    share = jnp.where(jump, 1.0, tuning.share)

    def keep(node: Array, kept: Array) -> Array:
        is_kept = jax.random.uniform(jax.random.fold_in(keep_key, node)) >= share
        return kept.at[node].multiply(is_kept)

    kept = fold_marked(shifts > 0, keep, shifts)
    prior = frame.wiring.prior(frame.target.trace(frame.join(base, kept)))
    intensities = Intensities.of(prior, tuning.intensities)
    log_levels = intensities.log_levels((shifts > 0).sum(), len(shifts) - 1)
    # A level stands for a unit interval, so that places have a density.
    level = jax.random.categorical(jax.random.fold_in(level_key, 1), log_levels)
    place = jnp.append(base, level + dither)

    scouts, num_turns = tuning.scouts, 1 + jump
    if scouts is None:
        places, correction = jnp.stack([place, blind_jump(jump_key, place)]), jnp.zeros(())
    else:
        far, correction = scouts.jump(jump_key, place)
        candidates, first = scouts.candidates(scout_key, place), (cursor * NUM_SCOUTS).astype(int)
        places = jnp.vstack([place, far, jnp.roll(candidates, -first, 0)])
        num_turns += jump * jnp.ceil(gain * _MOST_SCOUTS_A_SWEEP).astype(int)

    def attempt(turn: Array, carry: tuple[Visit, Array, Array, Array]) -> tuple:
        visit, log_drawn, chances, log_weights = carry
        state_key, draw_key, accept_key = jax.random.split(jax.random.fold_in(key, turn), 3)
        here, level = places[turn, :-1], jnp.floor(places[turn, -1]).astype(int)
        proposal = Proposal.at(frame, here, kept, intensities, level, share, jitter)
        chain, forced, sums = proposal.sum_out(state_key, None if is_collapsed else shifts)
        drawn = proposal.draw(draw_key, chain, forced, sums)

        def score(index: Array, scores: Array) -> Array:
            ratio = proposal.log_ratio(jnp.where(index, drawn, shifts))
            return scores.at[index].set(ratio - sums.log_total)

        # After the first turn, the current shifts have their score already.
        back, forth = lax.fori_loop(jnp.minimum(turn, 1), 2, score, jnp.full(2, log_drawn))
        forth = jnp.where((level >= 0) & (level < len(log_levels)), forth, jnp.inf)
        proposed = frame.visit(here, drawn)
        hastings = back - forth + jnp.select([turn == 0, turn == 1], [0.0, correction], -jnp.inf)
        visit, chance = metropolis(accept_key, visit, proposed, hastings)
        log_drawn = jnp.where((visit.point.others[frame.wiring.site] == drawn).all(), forth, back)
        log_weight = jnp.fmax(-proposed.potential - forth, -jnp.inf)
        return visit, log_drawn, chances.at[turn].set(chance), log_weights.at[turn].set(log_weight)

    start = visit, jnp.zeros(()), jnp.zeros(len(places)), jnp.full(len(places), jnp.nan)
    visit, _, chances, log_weights = lax.fori_loop(0, num_turns, attempt, start)
    if scouts is not None:
        scouts = scouts.having_tried(follow_key, candidates, jnp.roll(log_weights[2:], first))
    return visit, tuning._replace(scouts=scouts), chances[:2]


@move_for.register
def _shift_move(distribution: RateShifts, site: str, trace: Trace) -> ShiftMove:
    if trace[site]["fn"].shape() != distribution.shape():
        raise DataError(
            f"The site {site!r} holds several sets of shifts. Draw each as a site of its own, "
            "outside any plate."
        )
    return ShiftMove(site, Wiring.find(site, trace))
