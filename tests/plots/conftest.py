import matplotlib.pyplot as plt
import numpy as np
import pytest

import phylo_ppl as pp
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.maps import Events

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def tree():
    """Nodes: A 0, B 1, C 2, D 3, (A, B) 4, ((A, B), C) 5, the root 6."""
    return pp.Tree.from_newick("(((A:1,B:1):2,C:3):1,D:4);")


@pytest.fixture(scope="session")
def maps_of():
    """Build maps from the roots' states and rows of (map, node, position, from, to)."""

    def build(tree, observed, classes, roots, rows):
        events = Events.of(*np.reshape(rows, (-1, 5)).T)
        return pp.StochasticMaps.from_events(tree, StateSpace(observed, classes), roots, events)

    return build


@pytest.fixture(scope="session")
def maps(tree, maps_of):
    """Four maps over no/yes x slow/fast. A ends as "yes" in all, and the other tips as "no"."""
    rows = [
        (0, 0, 0.25, 0, 1),
        (1, 0, 0.75, 0, 1),
        (2, 0, 0.5, 2, 3),
        (3, 1, 0.5, 3, 2),
        (3, 4, 0.5, 2, 3),
    ]
    return maps_of(tree, ("no", "yes"), ("slow", "fast"), [0, 0, 2, 2], rows)


@pytest.fixture(scope="session")
def part():
    """Find the artist with a given gid."""

    def find(ax, gid):
        (found,) = ax.findobj(lambda artist: artist.get_gid() == gid)
        return found

    return find


@pytest.fixture(scope="session")
def color_at():
    """Render a figure and read the pixel at a point in data coordinates."""

    def read(ax, point):
        ax.figure.set_dpi(200)
        ax.figure.canvas.draw()
        pixels = np.asarray(ax.figure.canvas.buffer_rgba())
        x, y = ax.transData.transform(point)
        return pixels[len(pixels) - 1 - int(y), int(x), :3] / 255

    return read
