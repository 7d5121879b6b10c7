"""Branch lengths as parameters."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special, stats
from numpyro.distributions import biject_to, constraints, transforms

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array, on_common_backend
from phylo_ppl.data.tree import check_tree
from phylo_ppl.distributions import checks

_TYPICAL_LENGTH = 0.05


class _Lengths(constraints.ParameterFreeConstraint):
    """Positive numbers, which samplers reach through `_ExponentialQuantiles`."""

    event_dim = 1

    def __call__(self, value: Array) -> Array:
        return (value > 0).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.ones_like(prototype)


class _ExponentialQuantiles(transforms.ParameterFreeTransform):
    """From standard normal deviates to exponential ones.

    A branch that the data leave to its prior is then about normal, and so is one with many changes,
    for which this is a square. On a log scale the first has a long tail and a wall.
    """

    codomain = constraints.positive

    def __call__(self, deviates: Array) -> Array:
        return -_TYPICAL_LENGTH * special.log_ndtr(-deviates)

    def _inverse(self, lengths: Array) -> Array:
        units = lengths / _TYPICAL_LENGTH
        # Each formula sees only its own range, since a NaN in any would spoil the gradient.
        short = special.ndtri(-jnp.expm1(-jnp.where(units < 1, units, 1.0)))
        long = -special.ndtri(jnp.exp(-jnp.where((units >= 1) & (units < 700), units, 1.0)))
        # Where the tail underflows, Mills' ratio gives its quantile.
        twice = 2 * jnp.where(units < 700, 700.0, units)
        far = jnp.sqrt(twice - jnp.log(2 * np.pi * (twice - jnp.log(2 * np.pi * twice))))
        return jnp.where(units < 1, short, jnp.where(units < 700, long, far))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: None = None) -> Array:
        return np.log(_TYPICAL_LENGTH) + stats.norm.logpdf(x) + y / _TYPICAL_LENGTH


biject_to.register(_Lengths, lambda _: transforms.IndependentTransform(_ExponentialQuantiles(), 1))


class BranchLengths(dist.Independent):
    """An independent prior for each branch, on a scale that suits expected changes a character.

    A value has an entry for each node but the root. `on_tree` puts it on the tree.

    Parameters
    ----------
    tree : Tree
        Only its topology is used.
    prior : numpyro.distributions.Distribution
        That of one branch, or of each.

    Examples
    --------
    >>> tree = Tree.from_newick("((A,B),C);")
    >>> BranchLengths(tree, dist.Exponential(10.0)).event_shape
    (4,)
    >>> BranchLengths.on_tree(tree, [1, 2, 3, 4]).branch_lengths.tolist()
    [1.0, 2.0, 3.0, 4.0, 0.0]
    >>> BranchLengths.on_tree(tree, [1, 2, 3, 4], rooted=False).branch_lengths.tolist()
    [1.0, 2.0, 1.5, 1.5, 0.0]
    """

    def __init__(self, tree: Tree, prior: dist.Distribution) -> None:
        check_tree(tree)
        super().__init__(prior.expand((tree.num_nodes - 1,)), 1)

    @property
    def support(self) -> constraints.Constraint:
        """That of the prior; a positive one gets the scale."""
        is_positive = self.base_dist.support is constraints.positive
        return _Lengths() if is_positive else super().support

    @staticmethod
    def on_tree(tree: Tree, lengths: Array, *, rooted: bool = True) -> Tree:
        """Return the tree with these lengths.

        A reversible model sees only the sum of the two branches at a root. With ``rooted=False``
        they share the first one's value, and the second's is left to its prior.
        """
        backend, parent, lengths = on_common_backend(tree.parent[:-1], checks.as_floats(lengths))
        if not rooted:
            at_root = parent == tree.root
            halves = lengths[at_root.argmax()] / 2
            lengths = backend.where(at_root & (at_root.sum() == 2), halves, lengths)
        return tree.with_branch_lengths(backend.append(lengths, 0.0))
