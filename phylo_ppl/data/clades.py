"""Clades as users name them, and sums along a tree in NumPy, without a loop over its nodes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from phylo_ppl.data.errors import DataError, as_tuple
from phylo_ppl.data.tree import Tree

type Clade = int | str | Iterable[str] | None
"""A node index, or the names of tips whose common ancestor is meant; None for the whole tree."""


def _ancestor(tree: Tree, clade: Clade) -> int:
    if clade is None:
        return tree.root
    return tree.mrca(*as_tuple(clade)) if isinstance(clade, Iterable) else clade


def named_clades(clades: Mapping[str, Sequence[str]] | None) -> dict[str, tuple[str, ...]]:
    """Check a model's `clades=`, and return the tips that span each."""
    if not isinstance(clades, Mapping | None):
        raise DataError('clades must be a dict such as {"apes": ["Homo", "Hylobates"]}.')
    return {name: as_tuple(tips) for name, tips in (clades or {}).items()}


def clade_nodes(tree: Tree, clade: Clade) -> np.ndarray:
    """Mark the ancestor of a clade and its descendants."""
    return tree.clade_mask(_ancestor(tree, clade))


def clade_branches(tree: Tree, clade: Clade, stem: bool) -> np.ndarray:
    """Mark the nodes whose branches belong to a clade, with or without the one that leads to it."""
    ancestor = _ancestor(tree, clade)
    included = tree.clade_mask(ancestor)
    included[ancestor] = stem
    included[tree.root] = False
    if not included.any():
        raise DataError("A tip has no branch but its stem. Pass stem=True, or name two tips.")
    return included


def sum_above(tree: Tree, values: np.ndarray) -> np.ndarray:
    """Add up a first axis over each node and its ancestors."""
    steps = np.zeros((tree.num_nodes + 1, *values.shape[1:]), values.dtype)
    steps[tree.preorder] = values
    np.subtract.at(steps, tree.preorder + tree.subtree_size, values)
    return np.cumsum(steps, axis=0)[tree.preorder]


def sum_below(tree: Tree, values: np.ndarray) -> np.ndarray:
    """Add up a first axis over the descendants of each node."""
    passed = np.cumsum(values[np.argsort(tree.preorder)], axis=0)
    return passed[tree.preorder + tree.subtree_size - 1] - passed[tree.preorder]


def clade_sizes(tree: Tree) -> np.ndarray:
    """Count the tips at or below each node."""
    is_tip = np.arange(tree.num_nodes) < tree.num_tips
    return sum_below(tree, is_tip) + is_tip
