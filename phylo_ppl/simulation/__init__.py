"""Simulators of whole trees, in NumPy, since the size of a tree is random."""

from phylo_ppl.simulation.birth_death import simulate_tree

__all__ = ["simulate_tree"]
