"""Sampled ancestors: fossils that lie on the lineage of other samples."""

from dataclasses import replace

import numpy as np

from phylo_ppl.data.lengths import ROUNDING
from phylo_ppl.data.tree import Tree


def ancestors_as_tips(tree: Tree) -> tuple[Tree, tuple[str, ...]]:
    """Return a tree whose sampled ancestors are all tips, which can have data, and their names.

    RevBayes writes a sampled ancestor as a named one-child node. It becomes a tip on a branch of
    length 0, as MrBayes and BEAST write it. The names include the fossils that were so already.

    Examples
    --------
    >>> tree, ancestors = ancestors_as_tips(Tree.from_newick("((A:1)Fossil:1,B:2);"))
    >>> tree.to_newick(), ancestors
    ('(B:2.0,(A:1.0,Fossil:0.0):1.0);', ('Fossil',))
    """
    nodes = tree.to_nodes()
    named = [
        int(node) for node in np.flatnonzero(nodes.num_children == 1) if nodes.labels[int(node)]
    ]
    names = {nodes.labels[node] for node in named}
    if tree.has_branch_lengths:
        is_ancestor = (tree.branch_lengths == 0) & (tree.ages > ROUNDING * tree.height)
        names |= {name for name, flag in zip(tree.tip_names, is_ancestor, strict=False) if flag}
    if named:
        labels = np.array(nodes.labels, dtype=object)[[*range(tree.num_nodes), *named]]
        labels[named] = ""
        nodes = replace(
            nodes,
            parent=np.append(nodes.parent, named),
            lengths=np.append(nodes.lengths, np.zeros(len(named)) * tree.length),
            labels=labels.tolist(),
            comments=nodes.comments and [*nodes.comments, *[""] * len(named)],
            branch_fields=None,
        )
        tree = Tree.from_nodes(nodes)
    return tree, tuple(sorted(names))
