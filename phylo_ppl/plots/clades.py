"""Named bars beside the clades of a tree."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from phylo_ppl.data import Tree
from phylo_ppl.data.clades import Clade, clade_nodes
from phylo_ppl.plots.geometry import Placement
from phylo_ppl.plots.text import FONT_SIZE, widest

type Clades = Mapping[str, Clade]

GAP = 5.0


@dataclass(frozen=True)
class CladeBar:
    """A bar over a range of rows, and its name."""

    name: str
    first_row: float
    last_row: float
    offset: float
    """The distance in points from the innermost bars."""
    lengthwise: bool
    """Whether the name runs along the bar, which it does if it meets no other name."""

    @property
    def outer_edge(self) -> float:
        """Where the name ends, in points from the innermost bars."""
        across = 1.2 * FONT_SIZE if self.lengthwise else widest([self.name], FONT_SIZE)
        return self.offset + GAP + across


def clade_bars(tree: Tree, places: Placement, clades: Clades, row_height: float) -> list[CladeBar]:
    """Arrange the bars so that each lies outside those of the clades within it."""
    nodes = {
        str(name): np.flatnonzero(clade_nodes(tree, clade))[-1] for name, clade in clades.items()
    }
    names = sorted(nodes, key=nodes.__getitem__)
    order = np.array([nodes[name] for name in names], dtype=int)
    first, size = places.first_rows[order], places.clade_sizes[order]
    middle = first + size / 2
    half = np.array([widest([name], FONT_SIZE) + GAP for name in names]) / (2 * row_height)
    apart = np.abs(middle[:, None] - middle)
    would_touch = (apart >= (size[:, None] + size) / 2) & (apart < half[:, None] + half)
    overhangs_freely = ~would_touch.any(1) & (half <= np.minimum(middle, tree.num_tips - middle))
    lengthwise = (2 * half <= size) | overhangs_freely

    bars: list[CladeBar] = []
    for name, start, stop, along in zip(names, first, first + size, lengthwise, strict=True):
        inner = [bar.outer_edge + GAP for bar in bars if start <= bar.first_row < stop]
        bars.append(CladeBar(name, start, stop - 1, max(inner, default=0.0), along))
    return bars
