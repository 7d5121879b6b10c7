"""A tree as a plain table of nodes in any order: what parsers, writers and edits exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np


@dataclass(frozen=True)
class NodeTable:
    """One row for each node, unchecked.

    Attributes
    ----------
    parent : ndarray of int
        The row of each node's parent; -1 for the root.
    lengths : ndarray of float
        The branch above each node, NaN where absent. The root's is the root edge.
    labels : sequence of str
        The name of a tip, or the label of an internal node ("" for none).
    comments, branch_fields : sequence of str or None
        As in `Tree`; None where no node has any.
    rooted : bool or None
        What the source says about the root; None if it says nothing.
    name : str
        The name of the tree in its file.
    """

    parent: np.ndarray
    lengths: np.ndarray
    labels: Sequence[str]
    comments: Sequence[str] | None = None
    branch_fields: Sequence[str] | None = None
    rooted: bool | None = None
    name: str = ""

    @property
    def num_children(self) -> np.ndarray:
        """The number of children of each node."""
        return np.bincount(self.parent + 1, minlength=len(self.parent) + 1)[1:]

    def take(self, rows: np.ndarray) -> "NodeTable":
        """Keep two or more rows, in order. A node whose parent is left out becomes the root."""
        new_row = np.full(len(self.parent) + 1, -1)  # the spare last entry serves parent -1
        new_row[rows] = np.arange(len(rows))
        pick = itemgetter(*rows.tolist())
        return replace(
            self,
            parent=new_row[self.parent[rows]],
            lengths=self.lengths[rows],
            labels=pick(self.labels),
            comments=self.comments and pick(self.comments),
            branch_fields=self.branch_fields and pick(self.branch_fields),
        )
