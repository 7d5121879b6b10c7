"""The clades that the trees of a sample have in common. A clade is a set of tips."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.errors import list_some
from phylo_ppl.data.labelling import node_coords
from phylo_ppl.data.tree import check_tree
from phylo_ppl.inference.many import tree_sample


def _tip_sets(tree: Tree) -> list[int]:
    """Return the tips below each node, as the bits of a number."""
    sets = [1 << tip for tip in range(tree.num_tips)] + [0] * (tree.num_nodes - tree.num_tips)
    for node, parent in enumerate(tree.parent[:-1].tolist()):
        sets[parent] |= sets[node]
    return sets


def matching_nodes(tree: Tree, reference: Tree) -> np.ndarray:
    """Return, for each node of `reference`, the last common ancestor of its tips in `tree`.

    It is -1 where that ancestor has other tips too, so that `tree` lacks the clade.
    """
    lowest = {tips: node for node, tips in reversed([*enumerate(_tip_sets(tree))])}
    return np.array([lowest.get(tips, -1) for tips in _tip_sets(reference)])


def mcc_tree(trees: Iterable[Tree]) -> Tree:
    """Return the maximum clade credibility tree of a sample, with its own branch lengths.

    That is the first of the trees whose clades have the largest product of frequencies.

    Examples
    --------
    >>> newicks = ["((A:1,C:1):1,B:2);", "((A:1,B:1):1,C:2);", "((A:2,B:2):1,C:3);"]
    >>> mcc_tree(map(Tree.from_newick, newicks)).to_newick()
    '(C:2.0,(A:1.0,B:1.0):1.0);'
    """
    trees = tree_sample(trees)
    counts = Counter(tips for tree in trees for tips in set(_tip_sets(tree)))

    def credibility(tree: Tree) -> float:
        return math.fsum(math.log(counts[tips] / len(trees)) for tips in set(_tip_sets(tree)))

    return max(trees, key=credibility)


def reference_for(trees: Sequence[Tree], reference: Tree | None) -> Tree:
    """Return the user's reference if it has the trees' tips, or by default their `mcc_tree`."""
    if reference is None:
        return mcc_tree(trees)
    check_tree(reference)
    if unshared := sorted(set(reference.tip_names) ^ set(trees[0].tip_names)):
        raise DataError(
            f"Either the reference tree or the sample lacks {list_some(unshared)}. Prune them to "
            "the same tips."
        )
    return reference


def clade_support(trees: Iterable[Tree], reference: Tree | None = None) -> xr.DataArray:
    """Return the share of the trees that have the clade of each `node` of a reference tree.

    The reference is by default their `mcc_tree`.

    Examples
    --------
    >>> trees = [Tree.from_newick(text) for text in ["((A,B),C);", "((A,C),B);"]]
    >>> clade_support(trees, trees[0]).sel(node=trees[0].mrca("A", "B")).item()
    0.5
    """
    trees = tree_sample(trees)
    reference = reference_for(trees, reference)
    shares = np.mean([matching_nodes(tree, reference) >= 0 for tree in trees], axis=0)
    return xr.DataArray(shares, node_coords(reference), ["node"], name="support")
