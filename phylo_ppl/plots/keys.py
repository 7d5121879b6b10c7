"""Legends and colour bars, which sit in the top corners of a tree's axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, ScaledTranslation

from phylo_ppl.plots.colors import Palette
from phylo_ppl.plots.text import FONT_SIZE, INK, PLAIN, widest

type Key = Callable[[Axes, bool], tuple[float, float]]
"""Draws a key, flat if asked or else narrow, and returns its width and height in points."""

_BAR_LENGTH, _BAR_THICKNESS = 130.0, 7.0
_MOST_ROWS = 8


def size_in_points(artist: Artist) -> np.ndarray:
    """Return the width and height of anything that is on a figure."""
    figure = artist.get_figure(root=True)
    assert figure is not None
    return np.abs(artist.get_window_extent().size) * 72 / figure.dpi


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **style: Any) -> Legend:
    """Add a legend whose labels are plain text. It leaves an earlier legend in place."""
    defaults = {"frameon": False, "fontsize": FONT_SIZE, "title_fontsize": FONT_SIZE}
    spacing = {"borderaxespad": 0, "borderpad": 0, "columnspacing": 1.3, "handletextpad": 0.5}
    boxes = {"handlelength": 1.1, "handleheight": 1.0, "labelspacing": 0.35, "alignment": "left"}
    if earlier := ax.get_legend():
        ax.add_artist(earlier)
    options: dict[str, Any] = {**defaults, **spacing, **boxes, **style}
    legend = ax.legend(handles, labels, **options)
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(color=INK, **PLAIN)
    return legend


def state_key(
    palette: Palette, title: str | None = None, extra: Mapping[str, Any] | None = None
) -> Key:
    """Return a legend of states. `extra` gives more labels and their colours."""
    num_classes = len(palette.space.classes)
    order = np.arange(len(palette.rgb)).reshape(num_classes, -1).T.ravel()
    handles = [Patch(color=color, linewidth=0) for color in palette.rgb[order]]
    labels = [palette.space.names[state] for state in order]
    for label, color in (extra or {}).items():
        handles.append(Patch(color=color, linewidth=0))
        labels.append(label)

    def draw(ax: Axes, flat: bool) -> tuple[float, float]:
        fitting = max(1, int(size_in_points(ax)[0] / (widest(labels, FONT_SIZE) + 3 * FONT_SIZE)))
        columns = min(fitting, -(-len(labels) // (num_classes if flat else _MOST_ROWS)))
        legend = add_legend(ax, handles, labels, loc="upper left", ncols=columns, title=title)
        return tuple(size_in_points(legend))

    return draw


def size_key(title: str, areas: Mapping[str, float], color: Any) -> Key:
    """Return a legend of circles, from labels and their areas in square points."""
    style: dict[str, Any] = {"marker": "o", "linestyle": "", "mfc": color, "mec": INK, "mew": 0.4}
    handles = [Line2D([], [], markersize=area**0.5, **style) for area in areas.values()]

    def draw(ax: Axes, flat: bool) -> tuple[float, float]:
        layout = {"loc": "upper right", "ncols": len(areas), "alignment": "right"}
        legend = add_legend(ax, handles, list(areas), title=title, columnspacing=0.8, **layout)
        return tuple(size_in_points(legend))

    return draw


def color_bar_key(scale: ScalarMappable, title: str, ticks: Mapping[float, str] | None) -> Key:
    """Return a horizontal colour bar under its title."""

    def draw(ax: Axes, flat: bool) -> tuple[float, float]:
        length = min(_BAR_LENGTH, 0.45 * size_in_points(ax)[0])
        indent = max(8.0, widest(list((ticks or {}).values())[:1], FONT_SIZE - 1) / 2)
        top = 1.6 * FONT_SIZE if title else 2.0
        inches = ax.figure.dpi_scale_trans
        corner = ScaledTranslation(0, 1, ax.transAxes)  # type: ignore[arg-type]
        from_corner = Affine2D().scale(1 / 72) + inches + corner
        box = (indent, -top - _BAR_THICKNESS, length, _BAR_THICKNESS)
        bar = ax.figure.colorbar(
            scale, ax.inset_axes(box, transform=from_corner), orientation="horizontal"
        )
        bar.outline.set_visible(False)
        bar.ax.set_title(title, fontsize=FONT_SIZE, loc="left", pad=4, color=INK, **PLAIN)
        bar.ax.tick_params(labelsize=FONT_SIZE - 1, length=2.5, width=0.6, pad=2, colors=INK)
        if ticks is None:
            number_ticks(bar.ax.xaxis, scale)
        else:
            bar.ax.set_xticks(list(ticks), list(ticks.values()), **PLAIN)
        width = max(2 * indent + length, indent + widest([title], FONT_SIZE))
        return width, top + _BAR_THICKNESS + 1.6 * FONT_SIZE

    return draw


def number_ticks(axis: Any, scale: ScalarMappable) -> None:
    """Put a few round numbers on a colour bar, on a linear or a log scale."""
    low, high = scale.get_clim()
    if isinstance(scale.norm, LogNorm) and high / low > 6:
        steps = (1, 2, 5) if high / low < 30 else (1, 3) if high / low < 200 else (1,)
        axis.set_major_locator(LogLocator(subs=steps, numticks=5 if len(steps) == 1 else 9))
    else:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))
