"""A file of many trees as the input of a command."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from phylo_ppl.analyses.clades import reference_for
from phylo_ppl.cli.inputs import Inputs
from phylo_ppl.cli.options import ENCODING, THINNING, TREE_FILE, given
from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.errors import count
from phylo_ppl.inference.many import tree_sample
from phylo_ppl.io import read_tree, read_trees


def read_sample(arguments: Namespace) -> list[Tree] | None:
    """Return the trees of the file, unless it has only one or the user chose one."""
    thinning = given(arguments, THINNING)
    if "index" in arguments:
        if thinning:
            raise DataError("--index chooses one tree of the file. Leave out --burnin and --thin.")
        return None
    trees = read_trees(arguments.tree, **thinning, **given(arguments, [*TREE_FILE, ENCODING]))
    # MrBayes writes its consensus twice.
    return None if all(tree == trees[0] for tree in trees) and not thinning else tree_sample(trees)


def with_one_tree(arguments: Namespace, sample: list[Tree] | None) -> Namespace:
    """Let the last tree stand for a sample. The first may be a random start."""
    return arguments if sample is None else Namespace(**vars(arguments), index=-1)


def read_inputs(
    read: Callable[[Namespace], Inputs], arguments: Namespace, sample: list[Tree] | None
) -> Inputs:
    """Read and match the inputs. For a sample, their `tree` is the reference."""
    inputs = read(with_one_tree(arguments, sample))
    if sample is None:
        if "reference" in arguments:
            raise DataError("--reference is for a sample of trees, and here there is only one.")
        return inputs
    tips = inputs.tree.tip_names
    trees, own = [tree.prune(keep=tips) for tree in sample], None
    if "reference" in arguments:
        repairs = given(arguments, [*TREE_FILE, ENCODING])
        own = reference_for(sample, read_tree(arguments.reference, **repairs)).prune(keep=tips)
    origin = inputs.origin | {
        "Tree": f"{count(len(trees), 'tree')} from {arguments.tree}",
        "Reference tree": getattr(arguments, "reference", "That of maximum clade credibility"),
    }
    return replace(inputs, tree=reference_for(trees, own), trees=trees, origin=origin)
