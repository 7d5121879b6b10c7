"""Which of some named clades each branch belongs to."""

from collections.abc import Mapping, Sequence

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.arrays import Array, is_traced, on_common_backend
from phylo_ppl.data.errors import as_tuple

type Clades = Sequence[Sequence[str]] | Mapping[str, Sequence[str]]
"""For each clade, the names of tips whose most recent common ancestor is its base."""


def clade_regimes(tree: Tree, clades: Clades, *, stem: bool = True) -> Array:
    """Number the branch above each node by the smallest of the `clades` that it is in.

    Parameters
    ----------
    tree : Tree
    clades : list or dict
        For each clade, the names of tips whose most recent common ancestor is its base.
    stem : bool
        Whether the branch that leads to a clade belongs to it.

    Returns
    -------
    array of int, shape (nodes,)
        1 for the first clade, 2 for the second and so on; 0 outside them all. Index an array of
        optima or rates with it.

    Examples
    --------
    >>> clade_regimes(Tree.from_newick("((A:1,B:1):1,C:2);"), [("A", "B")]).tolist()
    [1, 1, 0, 1, 0]
    """
    if not isinstance(clades, Mapping) and any(isinstance(clade, str) for clade in clades):
        raise DataError(
            "clades must be a list of clades, each a tuple of tips that span it, as in "
            "[('A', 'B'), ('C', 'D')]. For a single tip, write ('A',)."
        )
    groups = clades.values() if isinstance(clades, Mapping) else clades
    nodes = [tree.mrca(*as_tuple(clade)) for clade in groups]
    if not is_traced(*nodes):
        _check_clades(tree, nodes, stem)
    backend, parent = on_common_backend(tree.parent)
    # Children precede parents, so of the clades around a branch the innermost has the lowest node.
    masks = [tree.clade_mask(node) if stem else tree.clade_mask(node)[parent] for node in nodes]
    around = [backend.where(m, node, len(parent)) for m, node in zip(masks, nodes, strict=True)]
    return backend.stack([backend.full(len(parent), len(parent)), *around]).argmin(0)


def _check_clades(tree: Tree, nodes: list[int], stem: bool) -> None:
    for node in nodes:
        if nodes.count(node) > 1:
            raise DataError(f"Two clades are the same: {tree.describe_node(node)}. Drop one.")
        if node == tree.root or (node < tree.num_tips and not stem):
            covered = "the whole tree" if node == tree.root else "no branch without its stem"
            raise DataError(
                f"The clade of {tree.describe_node(node)} covers {covered}. Name other tips."
            )
