"""Coordinates for a relaxed clock that suit both weak and strong data.

Many characters pin down rate x time on a branch. Standard normal deviates then lie on narrow,
curved ridges with the ages; but branch lengths as coordinates make a funnel when the rates hardly
vary. So each branch gets an invented measurement of its log number of changes, about as precise as
the data are. NUTS samples the measurements, and the deviates of the rates given them. This leaves
the prior of the rates as it is, and has neither ridge nor funnel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, Normal, constraints

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.kernels.inheritance import passed_down, path_sums


@passed_down
def _linear_paths(above: Array, weight: Array, value: Array) -> Array:
    return weight * above + value


class BranchCounts(Distribution):
    """The invented measurements, given the deviates.

    Each branch takes a normal step in its log rate, with a mean of minus half its variance. If the
    steps are `inherited`, a branch shows its parent's log rate and half of its own step.
    """

    support = constraints.real_vector
    pytree_data_fields = ("parent", "variances", "deviates", "expected", "noise")
    pytree_aux_fields = ("inherited",)

    def __init__(
        self, tree: Tree, changes: Array, variances: Array, deviates: Array, inherited: bool
    ) -> None:
        counts = 1 + changes * tree.branch_lengths
        self.parent, self.deviates, self.inherited = tree.parent, deviates, inherited
        self.variances, self.noise = variances * jnp.ones(tree.num_nodes), 1 / counts
        self.expected = jnp.log(counts) - self._shown * self.variances / 2
        super().__init__((), (tree.num_nodes - 1,))

    @property
    def _shown(self) -> float:
        return 0.5 if self.inherited else 1.0

    @property
    def _spread(self) -> Array:
        """The variance of a measurement, given the parent's rate."""
        return self._shown**2 * self.variances + self.noise

    def _steps(self, surprises: Array) -> Array:
        # The root of 0 has no derivative.
        left = jnp.sqrt(self.variances * self.noise / self._spread + 1e-300) * self.deviates
        return self.variances * (self._shown * surprises / self._spread - 0.5) + left

    def log_rates(self, value: Array) -> Array:
        """Return the log rate at each node."""
        steps = self._steps(jnp.append(value, 0.0) - self.expected)
        if not self.inherited:
            return steps
        weights = 1 - self._shown * self.variances / self._spread
        return _linear_paths(self.parent, jnp.zeros(()), (weights, steps))

    def _means(self, log_rates: Array) -> Array:
        return (self.expected + self.inherited * log_rates[self.parent])[:-1]

    def log_prob(self, value: Array, intermediates: list[Any] | None = None) -> Array:
        """Return the log density."""

        def one(value: Array) -> Array:
            means = self._means(self.log_rates(value)) if self.inherited else self.expected[:-1]
            return Normal(means, self._spread[:-1] ** 0.5, validate_args=False).log_prob(value)

        return jnp.vectorize(one, signature="(n)->(n)")(value).sum(-1)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw measurements."""

        def one(surprises: Array) -> Array:
            log_rates = path_sums(self.parent, self._steps(surprises).at[-1].set(0.0))
            return self._means(log_rates) + surprises[:-1]

        normal = jax.random.normal(key, (*sample_shape, len(self.parent)))
        return jnp.vectorize(one, signature="(n)->(m)")(normal * self._spread**0.5)
