"""State-dependent speciation and extinction, as matrices on the branches for the pruning core."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from phylo_ppl.data.arrays import Array
from phylo_ppl.kernels import pruning
from phylo_ppl.kernels.flow import (
    Flow,
    Place,
    first_steps,
    locate,
    log_stays_between,
    matrices_between,
    solve_flow,
)
from phylo_ppl.kernels.process import Group, Process
from phylo_ppl.kernels.transitions import generator, off_diagonal

_SQUARINGS = 60


class Lineages(NamedTuple):
    """The fields of `process.Branches`, and what the likelihood and the maps need beside them.

    A branch's matrix includes the sampling of its tip, and the speciation at its upper end unless
    it is its parent's first. So a node of any degree counts as the splits that it stands for.
    """

    rates: Array
    """With a leading axis over the partitions."""
    times: Array
    transitions: Array
    stays: Array
    matrices_for: Callable[[Array], Array]
    log_scale: Array
    """The log of what all the matrices together were divided by."""
    root_survival: Array
    """For each state of the root, the density that its lineages arise and leave samples."""
    flow: Flow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SSEProcess(Process):
    """The arguments of `SSE`. Its `rates` are those of the first partition."""

    speciation: Array
    extinction: Array
    sampling_fraction: Array
    """These three have axes (..., partitions, states)."""
    partition_rates: Array
    partition: Array
    """That of each node and of the branch above it."""
    ages: Array
    is_split: Array
    """Whether the branch above each node has an earlier sibling."""
    num_tips: int = field(metadata={"static": True})
    conditioned: bool = field(metadata={"static": True})
    max_steps: int = field(metadata={"static": True})

    def branch_arguments(self) -> list[tuple[Array, int]]:
        by_state = self.speciation, self.extinction, self.sampling_fraction
        return [*((array, 2) for array in by_state), (off_diagonal(self.partition_rates), 3)]

    def branches(self, *arguments: Array) -> Lineages:  # type: ignore[override]
        speciation, extinction, fraction, rates = arguments
        partition, tips = self.partition[:-1], self.num_tips
        ages = self.ages.at[:tips].set(0.0)
        tops = ages[self.parent[:-1]]
        spans = ages[-1:]
        if len(rates) > 1:
            is_member = partition == np.arange(1, len(rates))[:, None]
            spans = jnp.concatenate([spans, jnp.where(is_member, tops, 0.0).max(1)])
        spans = jnp.where(spans > 0, spans, 1.0)
        at_ends = self._factors_at_ends(speciation, fraction)
        is_instant = self.branch_lengths[:-1] == 0

        def solve(visible: Array) -> tuple[Array, Array, Flow, Place, Place]:
            parameters = speciation, extinction, generator(rates), visible, fraction
            flow = solve_flow(*parameters, spans=spans, max_steps=self.max_steps)
            present = Place(first_steps(flow)[partition[:tips]], jnp.zeros(tips))
            past = locate(flow, partition[tips:], ages[tips:-1])
            younger = jax.tree.map(lambda *parts: jnp.concatenate(parts), present, past)
            older = locate(flow, partition, tops)
            matrices, log_scales = matrices_between(flow, younger, older, tips)
            matrices = jnp.where(is_instant[:, None, None], np.eye(rates.shape[-1]), matrices)
            matrices *= at_ends
            return _with_root(matrices), jnp.where(is_instant, 0, log_scales), flow, younger, older

        transitions, log_scales, flow, younger, older = solve(generator(rates))
        log_stays = log_stays_between(flow, partition, tops - ages[:-1], younger, older)
        log_stays -= log_scales[:, None]
        stays = jnp.exp(jnp.where(is_instant[:, None], 0.0, log_stays)) * at_ends.diagonal(0, 1, 2)
        # The root's last child is the node before it.
        second_lineage = jnp.where(self.is_split[-2], speciation[0] * flow.survival, 1.0)
        return Lineages(
            rates,
            self.branch_lengths,
            transitions,
            _with_root(stays),
            lambda visible: solve(visible)[0],
            jnp.where(flow.solved, log_scales.sum(), jnp.nan),
            flow.survival * second_lineage,
            flow,
        )

    def _factors_at_ends(self, speciation: Array, fraction: Array) -> Array:
        """Return speciation in each branch's first state x sampling in its last, where due."""
        is_tip = np.arange(len(self.parent) - 1) < self.num_tips
        top = jnp.where(self.is_split[:-1], 1 + self.partition[self.parent[:-1]], 0)
        bottom = jnp.where(is_tip, 1 + self.partition[:-1], 0)
        rows, columns = (jnp.insert(array, 0, 1.0, axis=0) for array in (speciation, fraction))
        return (rows[:, None, :, None] * columns[:, None, :])[top, bottom]

    def log_likelihood(self, group: Group) -> Array:
        lineages: Lineages = group.branches  # type: ignore[assignment]
        value = super().log_likelihood(group) + lineages.log_scale
        if not self.conditioned:
            return value
        if self.root_rule != "fitzjohn":
            return value - jnp.log(lineages.root_survival @ group.root)
        # With weights L / sum L, the divisor is the ratio of two more likelihoods.
        weights = jnp.c_[jnp.ones_like(lineages.root_survival), lineages.root_survival]
        roots, tips = jnp.repeat(weights, len(value), axis=1), jnp.tile(group.tips, 2)
        logs = pruning.log_likelihood(group.parent, group.transitions, tips, roots).reshape(2, -1)
        return value + jnp.where(logs[0] > -jnp.inf, logs[0] - logs[1], 0.0)

    def log_inside_without_data(self, group: Group) -> Array:
        return pruning.log_inside(group.parent, group.transitions, jnp.ones_like(group.tips))

    def law_of_paths(self, group: Group) -> Flow:
        def by_character(array: Array) -> Array:
            return jnp.broadcast_to(array[..., None], (*array.shape, group.tips.shape[-1]))

        return jax.tree.map(by_character, group.branches.flow)  # type: ignore[attr-defined]


def _with_root(of_branches: Array) -> Array:
    return lax.pad(of_branches, 0.0, [(0, 1, 0), *[(0, 0, 0)] * (of_branches.ndim - 1)])


@jax.jit
def equilibrium(net_diversification: Array, rates: Array) -> Array:
    """Return the shares of the states in a large, old clade that began with equal shares."""
    growth = generator(rates) + net_diversification[..., None] * np.eye(rates.shape[-1])
    largest = lax.stop_gradient(abs(growth).max((-2, -1), keepdims=True))
    matrix = np.eye(rates.shape[-1]) + growth / jnp.where(largest > 0, 2 * largest, 1.0)

    def square(matrix: Array, _: None) -> tuple[Array, None]:
        product = matrix @ matrix
        return product / product.sum((-2, -1), keepdims=True), None

    return lax.scan(square, matrix, length=_SQUARINGS)[0].sum(-2)
