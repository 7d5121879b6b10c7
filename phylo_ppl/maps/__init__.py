"""Histories of a discrete trait on a tree: how they are held, summarised, written and read."""

from phylo_ppl.maps.annotated import write_annotated_tree
from phylo_ppl.maps.events import Events
from phylo_ppl.maps.simmap_reading import read_simmap
from phylo_ppl.maps.simmap_writing import write_map_summary, write_simmap
from phylo_ppl.maps.summaries import StochasticMaps

__all__ = [
    "Events",
    "StochasticMaps",
    "read_simmap",
    "write_annotated_tree",
    "write_map_summary",
    "write_simmap",
]
