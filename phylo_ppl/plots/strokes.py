"""Many coloured lines as one Matplotlib collection that stays quick to draw and small to save."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection

_MOST_SEPARATE = 3000
_MOST_IN_A_PATH = 500  # Agg refuses a path that covers too many pixels
_BREAK = np.full((1, 2), np.nan)


def coarse(colors: np.ndarray) -> np.ndarray:
    """Number colours so that those which look alike get the same number."""
    return np.round(colors[:, :3] * 63).astype(int) @ [64**2, 64, 1]


def strokes(
    lines: Sequence[np.ndarray],
    colors: np.ndarray,
    widths: np.ndarray,
    on_top: np.ndarray,
    **style: Any,
) -> LineCollection:
    """Return the lines in order; or, of thousands, those alike as one path, with `on_top` last."""
    if len(lines) > _MOST_SEPARATE:
        looks = np.stack([np.round(widths * 10), coarse(colors), on_top])
        order = np.lexsort(looks)
        is_new = np.diff(looks[:, order], prepend=-1).any(0)
        is_new[::_MOST_IN_A_PATH] = True
        lines = [
            np.concatenate(
                [part for index in group.tolist() for part in (_BREAK, lines[index])][1:]
            )
            for group in np.split(order, np.flatnonzero(is_new)[1:])
        ]
        colors, widths = colors[order[is_new]], widths[order[is_new]]
    # Caps that project close the corners, and leave no seam between the stretches of a branch.
    style |= {"capstyle": "projecting", "joinstyle": "round"}
    return LineCollection(lines, colors=colors, linewidths=widths, **style)
