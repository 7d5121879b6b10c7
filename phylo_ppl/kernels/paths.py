"""Exact paths of a Markov chain between given end states, without rejection.

Only branches that are known to hold a change come here, so the work follows the number of changes
and not the size of the tree. That number varies, which is why this is NumPy and not JAX.

Write ``exp(Q t) = C + D``, where the diagonal D is the chance of never leaving a state and C that
of a path with at least one change. A short branch is drawn by uniformization (Hobolth & Stone
2009). A long one is halved until it is short, by ``C(2t) = C C + C D + D C``, and halves without
a change are dropped. So a fast state that a path never visits costs next to nothing. All terms
are positive, and tiny probabilities keep their relative accuracy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from phylo_ppl.data.arrays import stable_argsort

# A short interval expects at most one tick of the clock, and 1 / 19! is below rounding error.
_SPARE_TERMS = 19
_FLOATS_A_CHUNK = 2**21


class Branches(NamedTuple):
    """Branches that each hold at least one change."""

    matrix: np.ndarray
    """Which of the rate matrices governs the branch."""
    time: np.ndarray
    first: np.ndarray
    last: np.ndarray


class Jumps(NamedTuple):
    """Changes of state, in order of branch and then of time."""

    branch: np.ndarray
    position: np.ndarray
    """The share of the branch that lies before the change."""
    source: np.ndarray
    target: np.ndarray


class _Intervals(NamedTuple):
    """Parts of branches that each hold at least one change."""

    branch: np.ndarray
    position: np.ndarray
    first: np.ndarray
    last: np.ndarray


def draw_paths(rates: np.ndarray, branches: Branches, rng: np.random.Generator) -> Jumps:
    """Draw the changes on each branch, given its end states and that there is at least one.

    `rates` has axes (matrices, from, to) and zeros on the diagonal.
    """
    parts = [Jumps(np.zeros(0, int), np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
    for rows, chunk in _chunks(rates, branches):
        jumps = chunk.draw(rng)
        parts.append(jumps._replace(branch=rows[jumps.branch]))
    jumps = Jumps(*map(np.concatenate, zip(*parts, strict=True)))
    order = stable_argsort(jumps.branch)
    return Jumps(*(column[order] for column in jumps))


def most_changes(rates: np.ndarray, branches: Branches) -> float:
    """Return a quick upper bound on the changes that `draw_paths` is expected to make."""
    ticks = rates.sum(2).max(1)[branches.matrix] * branches.time
    return float(np.sum(2 * ticks + 2 * rates.shape[-1]))


def estimate_changes(rates: np.ndarray, branches: Branches) -> float:
    """Return the changes that `draw_paths` is expected to make, less those close to another."""
    return sum(chunk.expected_intervals() for _, chunk in _chunks(rates, branches))


def _chunks(rates: np.ndarray, branches: Branches) -> Iterator[tuple[np.ndarray, "_Chunk"]]:
    """Yield as many branches at a time as fit in memory, the most often halved first."""
    num_states = rates.shape[-1]
    ticks = rates.sum(2).max(1)[branches.matrix] * branches.time
    halvings = np.maximum(np.frexp(ticks)[1], 0)
    num_terms = num_states + _SPARE_TERMS
    is_new = np.diff(branches.matrix, prepend=-1) != 0
    matrices_held = is_new * num_terms + (halvings > 0) * (num_terms + halvings)
    floats = np.cumsum(num_terms + matrices_held * num_states**2)
    ends = np.flatnonzero(np.diff(floats // _FLOATS_A_CHUNK)) + 1
    for rows in np.split(np.arange(len(ticks)), ends) if len(ticks) else ():
        rows = rows[np.argsort(-halvings[rows], kind="stable")]
        yield rows, _Chunk(rates, Branches(*(column[rows] for column in branches)), halvings[rows])


def _choose(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pick a column of each row in proportion to its weight; the first if all are zero."""
    cumulative = np.cumsum(weights, axis=1)
    chosen = (1 - rng.random(len(weights))) * cumulative[:, -1]
    return np.count_nonzero(cumulative < chosen[:, None], axis=1)


class _Chunk:
    """The probability tables of some branches, which are sorted by falling `halvings`."""

    def __init__(self, rates: np.ndarray, branches: Branches, halvings: np.ndarray) -> None:
        used, self.matrix = np.unique(branches.matrix, return_inverse=True)
        rates = rates[used]
        num_states, exits = rates.shape[-1], rates.sum(2)
        clock = exits.max(1, keepdims=True)
        self.branches, self.halvings = branches, halvings
        self.identity = np.eye(num_states)

        moves, stays = rates / clock[..., None], (clock - exits) / clock
        self.step = moves + stays[:, None] * self.identity
        orders = np.arange(num_states + _SPARE_TERMS)
        # After n ticks: the chance of never having left, and of each end state after a change.
        self.unchanged = stays[..., None] ** orders
        changed = [np.zeros_like(rates)]
        for order in orders[:-1]:
            changed.append(self.step @ changed[-1] + moves * self.unchanged[:, None, :, order])
        self.changed = np.stack(changed, axis=-1)

        time = np.ldexp(branches.time, -halvings)
        ticks = clock[self.matrix] * time[:, None]
        self.poisson = np.cumprod(np.c_[np.exp(-ticks), ticks / orders[1:]], axis=1)
        self.ladder = list(self._climb(exits, time))

    def _climb(self, exits: np.ndarray, time: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield C and D over twice the time at each level, for the branches that are longer."""
        size = np.count_nonzero(self.halvings)
        hazard = exits[self.matrix[:size]] * time[:size, None]
        change = np.einsum("bijn,bn->bij", self.changed[self.matrix[:size]], self.poisson[:size])
        for level in range(self.halvings[0]):
            size = np.count_nonzero(self.halvings > level)
            change, hazard = change[:size], hazard[:size]
            # Each doubling would double the rounding error of the row sums, which are known.
            total = change.sum(2)
            change *= (-np.expm1(-hazard) / np.where(total > 0, total, 1))[..., None]
            stay = np.exp(-hazard)
            yield change, stay
            change = change @ change + change * (stay[:, None] + stay[..., None])
            hazard = 2 * hazard

    def expected_intervals(self) -> float:
        """Return the expected number of short intervals that hold a change."""
        total = float(np.count_nonzero(self.halvings == 0))
        for level, (change, stay) in enumerate(self.ladder):
            if level == 0:
                counts = change
            counts, either = counts[: len(change)], change + stay[:, None] * self.identity
            counts = counts @ either + either @ counts
            whole = np.flatnonzero(self.halvings == level + 1)
            first, last = self.branches.first[whole], self.branches.last[whole]
            chances = self._midpoint_weights(level, whole, first, last).sum(1)
            total += np.sum(counts[whole, first, last] / np.where(chances > 0, chances, 1))
        return total

    def draw(self, rng: np.random.Generator) -> Jumps:
        """Draw the changes of each branch, in order of time."""
        size = len(self.halvings)
        intervals = _Intervals(np.arange(size), np.zeros(size), *self.branches[2:])
        for level in reversed(range(len(self.ladder))):
            intervals = self._halve(level, intervals, rng)
        return self._uniformize(intervals, rng)

    def _midpoint_weights(
        self, level: int, branch: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> np.ndarray:
        """Weigh a change in only the first half, only the second, and both by each state."""
        change, stay = self.ladder[level]
        once = change[branch, first, last]
        both = change[branch, first] * change[branch, :, last]
        return np.c_[once * stay[branch, last], stay[branch, first] * once, both]

    def _halve(self, level: int, intervals: _Intervals, rng: np.random.Generator) -> _Intervals:
        size = np.searchsorted(intervals.branch, len(self.ladder[level][0]))
        branch, position, first, last = (column[:size] for column in intervals)
        case = _choose(self._midpoint_weights(level, branch, first, last), rng)
        middle = np.select([case == 0, case == 1], [last, first], case - 2)
        later = position + np.ldexp(1.0, level - self.halvings[branch])
        halves = (branch, branch), (position, later), (first, middle), (middle, last)
        has_change = np.c_[case != 1, case != 0]
        return _Intervals(
            *(
                np.concatenate([np.stack(pair, axis=1)[has_change], column[size:]])
                for pair, column in zip(halves, intervals, strict=True)
            )
        )

    def _uniformize(self, intervals: _Intervals, rng: np.random.Generator) -> Jumps:
        branch, _, state, last = intervals
        matrix = self.matrix[branch]
        ticks = _choose(self.poisson[branch] * self.changed[matrix, state, last], rng)
        row, share, has_changed = np.arange(len(ticks)), np.zeros(len(ticks)), ticks < 0
        found = [(row[:0], share[:0], state[:0], state[:0])]
        while (going := ticks > 0).any():
            row, share, has_changed = row[going], share[going], has_changed[going]
            matrix, state, last, ticks = matrix[going], state[going], last[going], ticks[going]
            # The earliest of `ticks` uniform times in what is left of the interval.
            share = share - (1 - share) * np.expm1(np.log1p(-rng.random(len(row))) / ticks)
            ticks = ticks - 1
            ahead = self.changed[matrix, :, last, ticks]
            may_rest = has_changed | (state != last)
            ahead[np.arange(len(row)), last] += may_rest * self.unchanged[matrix, last, ticks]
            following = _choose(self.step[matrix, state] * ahead, rng)
            real = following != state
            found.append((row[real], share[real], state[real], following[real]))
            state, has_changed = following, has_changed | real
        columns = [np.concatenate(column) for column in zip(*found, strict=True)]
        order = stable_argsort(columns[0])
        row, share, source, target = (column[order] for column in columns)
        position = intervals.position[row] + np.ldexp(share, -self.halvings[branch[row]])
        return Jumps(branch[row], position, source, target)
