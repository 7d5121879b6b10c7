"""Coordinates that all results share, and hidden classes summed out."""

from typing import Any, Literal

import numpy as np

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice
from phylo_ppl.inference.labels import StateSpace

type Hidden = Literal["show", "sum"]


def node_coords(tree: Tree) -> dict[str, Any]:
    """Return the dimension `node`, whose labels are the tree's node indices, and its names."""
    names = np.array(tree.node_names, dtype=object)
    return {"node": np.arange(tree.num_nodes), "node_name": ("node", names)}


def shown_space(space: StateSpace, hidden: Hidden) -> StateSpace:
    """Return the states that a result has, with hidden classes shown or summed out."""
    check_choice("hidden", hidden, ("show", "sum"))
    return space if hidden == "show" else space._replace(classes=space.classes[:1])


def fold_states(array: Array, num_shown: int) -> Array:
    """Sum a last axis over hidden classes, down to `num_shown` states."""
    return array.reshape(*array.shape[:-1], -1, num_shown).sum(-2)
