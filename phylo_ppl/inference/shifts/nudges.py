"""Small changes to one shift. They need no rounding, so they work however sharp the posterior."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from phylo_ppl.inference.moves import Visit, metropolis
from phylo_ppl.inference.shifts.frame import Frame
from phylo_ppl.kernels.inheritance import nearest_marked
from phylo_ppl.kernels.loops import compact

_NEWBORN_SD = 2.0

type Nudge = tuple[Array, Array, Array]
"""New shifts, the change in the root's log rate, and Hastings' correction."""


def _pick(uniform: Array, flags: Array) -> tuple[Array, Array]:
    """Return one of the flagged nodes, and their number."""
    nodes, count = compact(flags)
    return nodes[(uniform * count).astype(int)], count


def nudge(key: Array, frame: Frame, visit: Visit) -> tuple[Visit, Array]:
    """Try one change of a random kind. Return the next visit and the chance of acceptance."""
    parent, (base, shifts) = frame.parent, frame.split(visit.point)
    nodes, num_branches = jnp.arange(len(parent)), len(parent) - 1
    uniform_key, normal_key, accept_key = jax.random.split(key, 3)
    kind, which, where, size = jax.random.uniform(uniform_key, (4,))
    normal = jax.random.normal(normal_key)
    step = normal * 2.0 * 0.02**size
    node, count = _pick(which, shifts > 0)
    unchanged = jnp.zeros(())

    def if_any(correction: Array) -> Array:
        return jnp.where(count > 0, correction, -jnp.inf)

    def change_rate() -> Nudge:
        return shifts.at[node].multiply(jnp.exp(step)), unchanged, if_any(step)

    def change_root_rate() -> Nudge:
        # The shifts make up for it, so that their clades keep their rates.
        moved = shifts > 0
        if frame.wiring.multiply:
            moved &= nearest_marked(parent, moved)[parent] == num_branches
        return jnp.where(moved, shifts * jnp.exp(-step), shifts), step, -step * moved.sum()

    def touching(node: Array) -> Array:
        near = (parent == node) | (parent == parent[node]) | (nodes == parent[node])
        return near & (nodes != node) & (nodes < num_branches)

    def slide() -> Nudge:
        other, choices = _pick(where, touching(node))
        correction = jnp.log(choices / touching(other).sum())
        correction = jnp.where((choices > 0) & (shifts[other] == 0), correction, -jnp.inf)
        return shifts.at[node].set(0.0).at[other].set(shifts[node]), unchanged, if_any(correction)

    def log_newborn(rate: Array) -> Array:
        return norm.logpdf(jnp.log(rate), scale=_NEWBORN_SD) - jnp.log(rate * num_branches)

    def add() -> Nudge:
        other, rate = (where * num_branches).astype(int), jnp.exp(_NEWBORN_SD * normal)
        correction = -jnp.log(count + 1.0) - log_newborn(rate)
        correction = jnp.where(shifts[other] == 0, correction, -jnp.inf)
        return shifts.at[other].set(rate), unchanged, correction

    def remove() -> Nudge:
        correction = jnp.log(count * 1.0) + log_newborn(shifts[node])
        return shifts.at[node].set(0.0), unchanged, if_any(correction)

    # Adding and removing must be equally likely.
    choice = (kind > np.cumsum([0.25, 0.45, 0.15, 0.075])).sum()
    proposed, scaling, correction = lax.switch(
        choice, [change_rate, change_root_rate, slide, add, remove]
    )
    base += scaling * frame.shear.direction
    return metropolis(accept_key, visit, frame.visit(base, proposed), correction)
