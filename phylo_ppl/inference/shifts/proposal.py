"""Whole sets of shifts, drawn from the exact posterior of a rounded model."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from phylo_ppl.inference.problem import Trace, unwrap
from phylo_ppl.inference.shifts.frame import Frame, Wiring
from phylo_ppl.inference.shifts.rounding import NUM_CLASSES, Cells, Intensities, odds_of
from phylo_ppl.kernels import rate_classes
from phylo_ppl.kernels.inheritance import shifted_rates
from phylo_ppl.kernels.loops import fold_marked
from phylo_ppl.kernels.process import stack_groups
from phylo_ppl.kernels.rate_classes import FREE, Classes, RoundedChain, Sums


def _groups(wiring: Wiring, trace: Trace) -> list[tuple[Array, ...]]:
    """Return `stack_groups` of each clock."""
    found = []
    for name in wiring.clocks:
        chain, mask = unwrap(trace[name]["fn"])
        tips = jnp.where(mask[..., None, None], chain.as_tips(trace[name]["value"]), 1.0)
        found.append(stack_groups(chain.process, tips)[0])
    return found


def sums_out_states(wiring: Wiring, trace: Trace) -> bool:
    """Say whether a `Proposal` does without the current shifts, as it does for one character.

    The states of several characters cannot be summed out together with the classes, so they are
    drawn first, given the current shifts.
    """
    return sum(len(tips) * tips.shape[-1] for _, _, tips, _ in _groups(wiring, trace)) <= 1


@dataclass(frozen=True)
class Proposal:
    """A distribution over the sets of shifts that hold some `kept` ones."""

    parent: Array
    num_tips: int
    kept: Array
    multiply: bool
    cells: Cells
    intensities: Intensities
    level: Array
    share: Array
    classes: Classes
    chains: list[RoundedChain]
    """Those of each clock, with its groups of characters along a first axis."""

    @classmethod
    def at(
        cls,
        frame: Frame,
        base: Array,
        kept: Array,
        known: Intensities,
        level: Array,
        share: Array,
        jitter: Array,
    ) -> "Proposal":
        """Round the model at a base. `share` is the chance that a shift is not among the kept."""
        wiring, parent = frame.wiring, frame.parent
        trace = frame.target.trace(frame.join(base, kept))
        cells = Cells.of(wiring.prior(trace), jitter)
        odds = jnp.append(1.0, cells.masses * share * odds_of(level, len(parent) - 1))
        successor = rate_classes.multiplied_classes(cells.rates) if wiring.multiply else None
        # Kept multipliers stay in the times. Kept rates come back as forced classes.
        own = 1.0 if wiring.multiply else shifted_rates(parent, kept, multiply=False)
        rounded = jax.vmap(partial(rate_classes.round_chain, class_rates=cells.rates))
        chains = [rounded(rates, t / own, *rest) for rates, t, *rest in _groups(wiring, trace)]
        intensities = Intensities.of(wiring.prior(trace), known)
        classes = Classes(cells.rates, odds, successor)
        num_tips = wiring.prior(trace).tree.num_tips
        return cls(
            parent,
            num_tips,
            kept,
            wiring.multiply,
            cells,
            intensities,
            level,
            share,
            classes,
            chains,
        )

    def _options(self, shifts: Array) -> Array:
        return self.cells.options(shifts - self.kept if self.multiply else shifts)

    def _classes(self, shifts: Array) -> Array:
        return rate_classes.classes_of(self.parent, self.classes, self._options(shifts))

    def sum_out(self, key: Array, current: Array | None) -> tuple[RoundedChain, Array, Sums]:
        """Run the tip-to-root pass: on the one character, or given states drawn at `current`."""
        forced = jnp.where(self.kept > 0, self._options(self.kept), FREE)
        if current is None and self.chains:
            chain, evidence = jax.tree.map(lambda array: array[0], self.chains[0]), jnp.ones(())
        else:
            logs = jnp.zeros((len(self.parent), NUM_CLASSES))
            for index, chains in enumerate(self.chains):
                assert current is not None
                logs += self._evidence(jax.random.fold_in(key, index), chains, current)
            evidence = jnp.exp(logs - logs.max(1, keepdims=True))
            rows, tips = jnp.zeros(len(self.parent), int), jnp.ones((self.num_tips, 1, 1))
            chain = RoundedChain(jnp.ones((1, 1, 1, NUM_CLASSES)), rows, tips, jnp.ones((1, 1)))
        sums = rate_classes.sum_over_shifts(self.parent, chain, evidence, self.classes, forced)
        return chain, forced, sums

    def _evidence(self, key: Array, chains: RoundedChain, current: Array) -> Array:
        classes = self._classes(current)

        def add(total: Array, group: tuple[Array, RoundedChain]) -> tuple[Array, None]:
            own = rate_classes.branch_evidence(group[0], self.parent, group[1], classes)
            return total + own, None

        nothing = jnp.zeros((len(self.parent), NUM_CLASSES))
        return lax.scan(add, nothing, (jax.random.split(key, len(chains.table)), chains))[0]

    def draw(self, key: Array, chain: RoundedChain, forced: Array, sums: Sums) -> Array:
        """Draw a set of shifts from what `sum_out` returned."""
        option_key, rate_key = jax.random.split(key)
        options = rate_classes.draw_options(
            option_key, self.parent, chain, self.classes, forced, sums
        )

        def place(node: Array, shifts: Array) -> Array:
            rate = self.cells.draw(jax.random.fold_in(rate_key, node), options[node])
            return shifts.at[node].set(rate)

        return fold_marked((options > 0) & (forced == FREE), place, self.kept)

    def log_ratio(self, shifts: Array) -> Array:
        """Return the log density of drawing a set, but for `Sums.log_total`, against that of the
        auxiliary choices: the level given the set, and which of its shifts are not kept."""
        num_branches = len(self.parent) - 1
        log_odds = jnp.log(odds_of(self.level, num_branches))
        total = fold_marked(
            (shifts > 0) & (self.kept == 0),
            lambda node, total: total + log_odds + self.cells.log_density(shifts[node]),
            -self.intensities.log_levels((shifts > 0).sum(), num_branches)[self.level],
        )
        of_group = partial(rate_classes.log_likelihood, self.parent, classes=self._classes(shifts))
        return total + sum(lax.map(of_group, chains).sum() for chains in self.chains)
