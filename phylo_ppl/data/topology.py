"""The canonical order of a tree's nodes, and the index arrays that follow from it."""

from typing import NamedTuple

import numpy as np

from phylo_ppl.data import limits
from phylo_ppl.data.arrays import read_only
from phylo_ppl.data.errors import DataError, list_some
from phylo_ppl.data.names import repeated
from phylo_ppl.data.nodes import NodeTable


class Links(NamedTuple):
    """The integer arrays of a `Tree`."""

    parent: np.ndarray
    previous_sibling: np.ndarray
    last_child: np.ndarray
    preorder: np.ndarray
    subtree_size: np.ndarray


def canonical_order(nodes: NodeTable) -> tuple[np.ndarray, np.ndarray]:
    """Check that a table is one tree with named tips, and put its rows in `Tree` order.

    Returns
    -------
    order : ndarray
        The row of each node of the tree.
    subtree_size : ndarray
        The number of nodes at and below each node of the tree.
    """
    _check_parents(nodes.parent)
    num_nodes = len(nodes.parent)
    num_children = nodes.num_children
    tips = _tips_by_name(nodes, np.flatnonzero(num_children == 0).tolist())
    first_tip = np.full(num_nodes + 1, num_nodes)
    first_tip[tips] = np.arange(len(tips))

    # Each list has a spare last entry, in which the root's parent (-1) lands.
    first, height, size = first_tip.tolist(), [0] * (num_nodes + 1), [1] * (num_nodes + 1)
    for node, above in _children_first(nodes.parent, num_children):
        size[above] += size[node]
        if height[above] <= height[node]:
            height[above] = height[node] + 1
        if first[above] > first[node]:
            first[above] = first[node]
    order = np.argsort(np.array(height[:-1]) * num_nodes + np.array(first[:-1]))
    return order, np.array(size)[order]


def _check_parents(parent: np.ndarray) -> None:
    if len(parent) < 2:
        raise DataError("A tree needs at least a root and one tip.")
    if parent.min() < -1 or parent.max() >= len(parent):
        raise DataError(f"Each parent must be a node from 0 to {len(parent) - 1}, or -1.")
    num_roots = np.count_nonzero(parent == -1)
    if num_roots != 1:
        raise DataError(f"A tree has one root, whose parent is -1, but {num_roots} nodes are so.")


def _tips_by_name(nodes: NodeTable, tips: list[int]) -> list[int]:
    limits.enforce("MAX_TIPS", len(tips), "tips")
    names = [nodes.labels[tip] for tip in tips]
    distinct = set(names)
    if "" in distinct:
        raise DataError(f"Tip number {names.index('') + 1} has no name. Name every tip.")
    if len(distinct) < len(names):
        raise DataError(
            f"Several tips are named {list_some(repeated(names))}. Give each its own name."
        )
    return sorted(tips, key=nodes.labels.__getitem__)


def _children_first(parent: np.ndarray, num_children: np.ndarray) -> "zip[tuple[int, int]]":
    """Pair each node with its parent, in an order that has every child before its parent."""
    parents = parent.tolist()
    if np.all(parent[:-1] > np.arange(len(parent) - 1)):
        return zip(range(len(parents)), parents, strict=True)
    waiting = [*num_children.tolist(), 0]
    ready = np.flatnonzero(num_children == 0).tolist()
    for node in ready:
        waiting[parents[node]] -= 1
        if waiting[parents[node]] == 0:
            ready.append(parents[node])
    if len(ready) < len(parents):
        stuck = next(node for node, children in enumerate(waiting) if children > 0)
        raise DataError(f"Node {stuck} is its own ancestor, so these parents do not form a tree.")
    return zip(ready, parent[ready].tolist(), strict=True)


def link_nodes(parent: np.ndarray, subtree_size: np.ndarray) -> Links:
    """Derive the index arrays of a tree whose nodes are in canonical order."""
    children = np.argsort(parent[:-1], kind="stable")
    above = parent[children]
    is_eldest = np.concatenate([[True], above[1:] != above[:-1]])
    is_youngest = np.concatenate([is_eldest[1:], [True]])

    previous_sibling = np.full(len(parent), -1)
    previous_sibling[children[1:]] = np.where(is_eldest[1:], -1, children[:-1])
    last_child = np.full(len(parent), -1)
    last_child[above[is_youngest]] = children[is_youngest]

    # A walk reaches a child one step after its parent, plus the subtrees of its elder siblings.
    passed = np.cumsum(subtree_size[children]) - subtree_size[children]
    steps = np.zeros(len(parent), dtype=int)
    steps[children] = 1 + passed - np.maximum.accumulate(np.where(is_eldest, passed, 0))
    arrays = parent, previous_sibling, last_child, sum_from_root(parent, steps), subtree_size
    return Links(*(read_only(array, np.int32) for array in arrays))


def sum_from_root(parent: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add up the values on the path from the root to each node, for nodes in canonical order."""
    totals, parents = values.tolist(), parent.tolist()
    for node in range(len(totals) - 2, -1, -1):
        totals[node] += totals[parents[node]]
    return np.array(totals)


def first_tips(parent: np.ndarray) -> list[int]:
    """Return the lowest-numbered tip at or below each node, for nodes in canonical order."""
    first = list(range(len(parent)))
    for node, above in enumerate(parent[:-1].tolist()):
        first[above] = min(first[above], first[node])
    return first
