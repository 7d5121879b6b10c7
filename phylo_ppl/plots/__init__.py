"""Matplotlib figures of trees, states, maps and rates. Each takes `ax` and returns it."""

from phylo_ppl.plots.nodes import plot_pies, plot_states
from phylo_ppl.plots.trees import plot_tree

__all__ = ["plot_pies", "plot_states", "plot_tree"]
