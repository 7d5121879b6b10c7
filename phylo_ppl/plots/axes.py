"""Figures of an exact size, and one look for the axes of all charts."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from phylo_ppl.plots.text import FONT_SIZE, INK, PLAIN


def new_axes(width: float, height: float, margins: Sequence[float] = (8, 8, 8, 24)) -> Axes:
    """Make a figure around axes of a size in points, with margins left, bottom, right and top."""
    left, bottom, right, top = margins
    whole = np.array([left + width + right, bottom + height + top])
    figure = plt.figure(figsize=tuple(whole / 72), layout="none")
    return figure.add_axes(tuple(np.array([left, bottom, width, height]) / np.tile(whole, 2)))


def settle(ax: Axes) -> Axes:
    """Let a figure's layout engine place the axes now, so that they can be measured."""
    figure = ax.get_figure(root=True)
    if figure is not None and (engine := figure.get_layout_engine()):
        engine.execute(figure)
    return ax


def clear_axes(ax: Axes) -> None:
    """Remove the frame, the ticks and the grid."""
    ax.set(xticks=[], yticks=[], facecolor="none")
    ax.spines[:].set_visible(False)
    ax.grid(False)


def style_chart(ax: Axes, x_title: str, y_title: str | None) -> None:
    """Title the axes and keep their frame light. Without `y_title`, y has no line or ticks."""
    ax.spines[:].set(visible=False, color=INK, linewidth=0.7)
    ax.spines[["bottom"] if y_title is None else ["bottom", "left"]].set_visible(True)
    ax.tick_params(labelsize=FONT_SIZE - 1, colors=INK, width=0.7, length=3)
    if y_title is None:
        ax.tick_params(axis="y", length=0, labelsize=FONT_SIZE)
    ax.set_xlabel(x_title, fontsize=FONT_SIZE, color=INK, **PLAIN)
    ax.set_ylabel(y_title or "", fontsize=FONT_SIZE, color=INK, **PLAIN)
