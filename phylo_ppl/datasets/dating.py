"""Topologies with matrices and fossils, ready to be dated."""

from typing import TYPE_CHECKING, NamedTuple

from phylo_ppl.data import Characters, Tree, ancestors_as_tips, match
from phylo_ppl.datasets.download import path
from phylo_ppl.io import read_characters, read_traits, read_tree

if TYPE_CHECKING:
    import pandas as pd


class FossilData(NamedTuple):
    """A tree and its characters, with the arguments of `models.dating` that date its tips."""

    tree: Tree
    data: Characters
    fossils: "pd.DataFrame"
    sampled_ancestors: tuple[str, ...]


def living_bears() -> tuple[Tree, Characters]:
    """Return a tree of the eight living bears, and the character sets "cytb" and "irbp".

    The tree is that of dos Reis et al. (2012). The files are those of the RevBayes tutorials
    (CC BY 4.0); see `path` for how they are fetched.
    """
    tree = read_tree(path("bears/bears_dosReis.tre"))
    return tree, _bear_matrices(tree, "cytb", "irbp")


def fossil_bears() -> FossilData:
    """Return a tree of 8 living and 12 fossil bears, their "morphology" and "cytb", and the ages.

    The tree is the RevBayes tutorials' summary of an analysis after Heath et al. (2014), with five
    sampled ancestors. The morphology is from Abella et al. (2012). The files are those of the
    tutorials (CC BY 4.0); see `path` for how they are fetched.
    """
    tree, ancestors = ancestors_as_tips(read_tree(path("bears/bears.mcc.tre")))
    ages = match(tree, read_traits(path("bears/bears_taxa.tsv")), unmatched="missing")[1]
    return FossilData(tree, _bear_matrices(tree, "morphology", "cytb"), ages, ancestors)


def primate_sequences() -> tuple[Tree, Characters]:
    """Return a tree of 23 primates, and 1,141 sites of their cytochrome b.

    The files are those of the RevBayes tutorials (Höhna et al. 2016); see `path` for how they are
    fetched.
    """
    tree = read_tree(path("primates23/primates.tree"))
    return match(tree, read_characters(path("primates23/primates_cytb.nex")))


def _bear_matrices(tree: Tree, *names: str) -> Characters:
    parts = {name: read_characters(path(f"bears/bears_{name}.nex")) for name in names}
    return Characters.join(**{n: match(tree, part, "missing")[1] for n, part in parts.items()})
