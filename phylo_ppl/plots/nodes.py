"""Ancestral states at the nodes of a tree."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.path import Path
from matplotlib.transforms import IdentityTransform

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.labelling import Hidden, fold_states, shown_space
from phylo_ppl.data.tree import check_tree
from phylo_ppl.plots.canvas import Canvas, TreeOptions
from phylo_ppl.plots.colors import UNCERTAIN, Colors, Palette
from phylo_ppl.plots.inputs import one_character, space_of
from phylo_ppl.plots.keys import size_key, state_key
from phylo_ppl.plots.text import INK
from phylo_ppl.plots.trees import BRANCH_GREY

_MOST_SPREAD_NODES = 160
_THINNEST_SLICE = 1e-3


def plot_pies(
    tree: Tree,
    states: xr.DataArray,
    *,
    hidden: Hidden = "show",
    colors: Colors = None,
    nodes: Sequence[int] | None = None,
    radius: float | None = None,
    **options: Unpack[TreeOptions],
) -> Axes:
    """Draw the probabilities of the states at each node as a pie.

    Where tips are too close for pies they form a band, the branches take the colours of the
    states, and pies go to the largest clades as far as they do not overlap.

    Parameters
    ----------
    tree : Tree
    states : xarray.DataArray
        From `ancestral_states`, for one character.
    hidden : {"show", "sum"}
        Whether hidden classes are drawn as shades, or summed out.
    colors : dict or list, optional
        Colours for the observed states, or for single classes such as "yes (fast)".
    nodes : list of int, optional
        The ancestors that get a pie.
    radius : float, optional
        In points.
    **options
        As for `plot_tree`: `ax`, `layout`, `tip_labels`, `clades` and the rest.
    """
    probabilities, is_known, palette = _read_states(tree, states, hidden, colors)
    canvas = Canvas(tree, [state_key(palette)], tips="dots", **options)
    if canvas.has_room_at_tips:
        canvas.linewidths = np.minimum(canvas.linewidths, options.get("linewidth") or 0.9)
        canvas.paint_branches(np.tile(BRANCH_GREY, (tree.num_nodes, 1)))
    else:
        canvas.paint_branches(palette.blend(probabilities))
    radius = radius or _usual_radius(tree)
    shown = _chosen_nodes(canvas, nodes, radius)
    _add_pies(canvas, shown[is_known[shown]], probabilities, palette, radius, "pies")
    _mark_tips(canvas, probabilities, palette)
    return canvas.ax


def plot_states(
    tree: Tree,
    states: xr.DataArray,
    *,
    hidden: Hidden = "show",
    colors: Colors = None,
    nodes: Sequence[int] | None = None,
    radius: float | None = None,
    **options: Unpack[TreeOptions],
) -> Axes:
    """Draw each ancestor's most probable state as a dot whose area is its probability.

    A branch has the colour of the node at its young end. The tips and the parameters are those of
    `plot_pies`.
    """
    probabilities, is_known, palette = _read_states(tree, states, hidden, colors)
    best = np.where(is_known[:, None], palette.rgb[probabilities.argmax(1)], UNCERTAIN)
    radius = radius or _usual_radius(tree)
    area = (2 * radius) ** 2
    sizes = size_key("Probability", {f"{p:g}": p * area for p in (0.25, 0.5, 1)}, "white")
    canvas = Canvas(tree, [sizes, state_key(palette)], tips="dots", **options)
    canvas.linewidths = np.minimum(canvas.linewidths, options.get("linewidth") or 1.3)
    canvas.paint_branches(best)
    shown = _chosen_nodes(canvas, nodes, radius)
    shown = shown[is_known[shown]]
    areas = area * probabilities.max(1)
    x, y = canvas.node_points(shown).T
    style: dict[str, Any] = {"edgecolors": INK, "linewidths": 0.3, "zorder": 3, "gid": "states"}
    canvas.ax.scatter(x, y, areas[shown], facecolors=best[shown], clip_on=False, **style)
    _mark_tips(canvas, probabilities, palette)
    return canvas.ax


def _read_states(
    tree: Tree, states: xr.DataArray, hidden: Hidden, colors: Colors
) -> tuple[np.ndarray, np.ndarray, Palette]:
    """Return the probabilities, which nodes have any, and their colours."""
    check_tree(tree)
    if not isinstance(states, xr.DataArray) or not {"node", "state"} <= set(states.dims):
        raise DataError("states must be the result of ancestral_states, with nodes and states.")
    states = one_character(states)
    names = states.coords.get("node_name")
    if states.sizes["node"] != tree.num_nodes or (
        names is not None and tuple(names.values) != tree.node_names
    ):
        raise DataError("states is not for the nodes of this tree. Pass the tree that was fitted.")
    if draws := [name for name in states.dims if name not in ("node", "state")]:
        states = states.mean(draws)
    # A clade that no tree of a sample has is NaN. Equal shares make its branch grey.
    is_known = states.notnull().any("state")
    states = states.where(is_known, 1 / states.sizes["state"])
    if not np.allclose(states.sum("state", skipna=False), 1, atol=1e-3):
        raise DataError(
            "The probabilities of a node's states must sum to 1. To draw those of one state, use "
            "plot_tree(tree, states.sel(state=...))."
        )
    space = shown_space(space_of(states), hidden)
    probabilities = fold_states(states.transpose("node", "state").values, len(space.names))
    return np.asarray(probabilities), is_known.values, Palette.of(space, colors)


def _usual_radius(tree: Tree) -> float:
    return float(np.interp(tree.num_tips, [20, 80, 250], [6, 4.2, 3.4]))


def _chosen_nodes(canvas: Canvas, nodes: Sequence[int] | None, radius: float) -> np.ndarray:
    tree = canvas.tree
    if nodes is not None:
        for node in nodes:
            tree.clade_mask(node)  # refuses an index that is out of range
        return np.asarray(nodes, dtype=int)
    ancestors = np.arange(tree.num_tips, tree.num_nodes)
    if canvas.has_room_at_tips:
        return ancestors
    largest = ancestors[np.argsort(-canvas.places.clade_sizes[ancestors], kind="stable")]
    largest = largest[: 4 * _MOST_SPREAD_NODES]
    points = canvas.node_points(largest) / canvas.point
    if not canvas.is_fan:
        points[:, 1] *= canvas.point * canvas.row_height
    kept = [0]
    for index in range(1, len(largest)):
        if np.hypot(*(points[kept] - points[index]).T).min() > 2.1 * radius:
            kept.append(index)
    return largest[kept[:_MOST_SPREAD_NODES]]


def _mark_tips(canvas: Canvas, probabilities: np.ndarray, palette: Palette) -> None:
    tips = np.arange(canvas.tree.num_tips)
    if canvas.has_room_at_tips:
        _add_pies(canvas, tips, probabilities, palette, canvas.tip_radius, "tips")
    else:
        canvas.paint_band(palette.blend(probabilities[tips]))


def _add_pies(
    canvas: Canvas,
    nodes: np.ndarray,
    probabilities: np.ndarray,
    palette: Palette,
    radius: float,
    gid: str,
) -> None:
    """Draw all pies as one collection, each a white disc and then its slices."""
    # The classes of one observed state lie side by side.
    order = np.arange(len(palette.rgb)).reshape(len(palette.space.classes), -1).T.ravel()
    paths, faces, owners = [], [], []
    for node, shares in zip(nodes, probabilities[nodes][:, order], strict=True):
        angles = 90 - 360 * np.append(0, np.cumsum(shares))
        slices = np.flatnonzero(shares >= _THINNEST_SLICE)
        wedges = [Path.wedge(angles[index + 1], angles[index]) for index in slices]
        paths += [_RIM, *(wedges if len(slices) > 1 else [Path.unit_circle()])]
        faces += [(1.0, 1.0, 1.0), *palette.rgb[order[slices]]]
        owners += [node] * (1 + len(slices))
    pies = PathCollection(
        paths,
        sizes=[radius**2],
        offsets=canvas.node_points(np.array(owners, dtype=int)),
        offset_transform=canvas.ax.transData,
        transform=IdentityTransform(),
        facecolors=faces,
        linewidths=0,
        zorder=3,
        snap=False,
        gid=gid,
    )
    canvas.add(pies)


_RIM = Path.circle(radius=1.1)
