"""Coordinates that all results share, and hidden classes summed out."""

from typing import Any, Literal, NamedTuple

import numpy as np

from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice
from phylo_ppl.data.tree import Tree

type Hidden = Literal["show", "sum"]


class StateSpace(NamedTuple):
    """The names of a chain's states, indexed by ``observed + states x class``."""

    observed: tuple[str, ...]
    classes: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        """One name for each state of the chain."""
        if len(self.classes) == 1:
            return list(self.observed)
        return [f"{state} ({name})" for name in self.classes for state in self.observed]

    def coords(self, dimension: str = "state") -> dict[str, Any]:
        """Return xarray coordinates for a dimension over the chain's states."""
        if len(self.classes) == 1:
            return {dimension: self.names}
        prefix = dimension.removesuffix("state")
        return {
            dimension: self.names,
            f"{prefix}observed_state": (dimension, list(self.observed) * len(self.classes)),
            f"{prefix}rate_class": (dimension, np.repeat(self.classes, len(self.observed))),
        }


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
