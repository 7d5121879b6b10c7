"""From the files and options of a command to a tree and its data."""

from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from phylo_ppl.cli.options import DATA_FILE, ENCODING, TREE_FILE, given
from phylo_ppl.data import Characters, DataError, Tree, match
from phylo_ppl.data.errors import count, list_some
from phylo_ppl.data.matching import pair_with_tree
from phylo_ppl.io import read_characters, read_traits, read_tree


@dataclass(frozen=True)
class Inputs:
    """What is fitted, and for the report where it came from."""

    tree: Tree
    data: Any
    origin: dict[str, str]
    trees: list[Tree] | None = None
    """A sample, whose reference is `tree`."""
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those for the model that were read from files."""


def discrete_traits(arguments: Namespace) -> Inputs:
    """Read a tree and one discrete character, or several if the user says so."""
    tree, data = tree_in(arguments), characters_in(arguments)
    if len(data) > 1 and not {"columns", "all_columns"} & vars(arguments).keys():
        raise DataError(
            f"{arguments.data} holds {len(data):,} characters: {list_some(data.names)}. Choose one "
            "with --columns NAME, or let them all share their rates with --all-columns."
        )
    return matched(arguments, tree, data)


def continuous_traits(arguments: Namespace) -> Inputs:
    """Read a tree and a table of measurements."""
    tree, data = tree_in(arguments), read_traits(**_data_file(arguments, without="states"))
    return matched(arguments, tree, data)


def tree_in(arguments: Namespace) -> Tree:
    """Read TREE."""
    return read_tree(arguments.tree, **given(arguments, [*TREE_FILE, ENCODING]))


def characters_in(arguments: Namespace) -> Characters:
    """Read DATA as discrete characters."""
    data = read_characters(**_data_file(arguments, without="decimal"))
    if renames := getattr(arguments, "rename_states", None):
        data = data.rename_states({old: ",".join(new) for old, new in renames})
    return data


def _data_file(arguments: Namespace, without: str) -> dict[str, Any]:
    if arguments.data is None:
        raise DataError(f"The model {arguments.model} needs a file of traits after the tree.")
    options = given(arguments, [*DATA_FILE, ENCODING])
    if without in options:
        raise DataError(f"--{without} does not apply to the traits of the model {arguments.model}.")
    return {"path": arguments.data, **options}


def matched(arguments: Namespace, tree: Tree, data: Characters | pd.DataFrame) -> Inputs:
    """Bring a tree and data onto the same taxa, and note what was left out."""
    unmatched: Any = getattr(arguments, "unmatched", "error")
    pairing, origin = pair_with_tree(tree, data), {"Tree": arguments.tree, "Data": arguments.data}
    if tips := pairing.tips_without_data:
        fate = "pruned" if unmatched == "prune" else "kept, with missing data"
        origin["Tips without data"] = f"{count(len(tips), 'tip')}, {fate}: {list_some(tips)}"
    if taxa := pairing.taxa_without_tip:
        origin["Rows without a tip"] = f"{count(len(taxa), 'row')}, left out: {list_some(taxa)}"
    tree, data = match(tree, data, unmatched)
    # Only now, since a character may vary among the rows of a file but not among these tips.
    if isinstance(data, Characters) and "drop_contradicting" in arguments:
        names, data = data.names, data.drop_contradicting(arguments.drop_contradicting)
        if dropped := sorted(set(names) - set(data.names), key=names.index):
            origin["Characters left out"] = f"{len(dropped):,}: {list_some(dropped)}"
    return Inputs(tree, data, origin)
