"""Bringing a tree and a data set onto the same taxa."""

from typing import Any, Literal

import numpy as np

from phylo_ppl.data.characters import Characters, conflicting_rows
from phylo_ppl.data.errors import check_choice
from phylo_ppl.data.names import Interned
from phylo_ppl.data.pairing import Pairing, pair_names
from phylo_ppl.data.tree import Tree, check_tree

type Unmatched = Literal["error", "prune", "missing"]


def match[Data](tree: Tree, data: Data, unmatched: Unmatched = "error") -> tuple[Tree, Data]:
    """Align a data set with the tips of a tree.

    Names match if they are equal, or if they differ only in letter case or in a space for an
    underscore and fit a single tip. Repeated rows are merged if they agree.

    Parameters
    ----------
    tree : Tree
    data : Characters, pandas.DataFrame or pandas.Series
        A pandas object is indexed by taxon.
    unmatched : {"error", "prune", "missing"}
        What to do about names that only one side has. "prune" keeps the taxa that are in both.
        "missing" keeps every tip, gives missing data to those without a row, and drops the rows
        without a tip.

    Returns
    -------
    tree : Tree
    data : same type as `data`
        Its rows have the order and the spelling of `tree.tip_names`.

    Raises
    ------
    MatchError
        If a name is unmatched and `unmatched` is "error", or if no name matches.

    Examples
    --------
    >>> tree = Tree.from_newick("((Mus_musculus:1,Rattus:1):1,Homo:2);")
    >>> trait = Characters.from_dict({"mus musculus": 0, "Homo": 1, "Pan": 1})
    >>> tree, trait = match(tree, trait, unmatched="prune")
    >>> trait.taxa
    ('Homo', 'Mus_musculus')
    """
    check_choice("unmatched", unmatched, ["error", "prune", "missing"])
    pairing = pair_with_tree(tree, data)
    rows = pairing.rows
    if (rows < 0).all() or (unmatched == "error" and not pairing.is_complete):
        raise pairing.error()
    if unmatched == "prune":
        tree, rows = tree.prune(drop=pairing.tips_without_data), rows[rows >= 0]
    return tree, _take_rows(data, rows, tree.tip_names)


def pair_with_tree(tree: Tree, data: Any) -> Pairing:
    """Find each tip's row, refusing rows that name one tip and disagree."""
    check_tree(tree)
    taxa = data._taxa if isinstance(data, Characters) else Interned(_index_of(data))
    pairing = pair_names(tree._tips, taxa)
    for first, second in pairing.repeats:
        if not _rows_agree(data, first, second):
            raise conflicting_rows(taxa.items[first], taxa.items[second])
    return pairing


def _index_of(data: Any) -> list[str]:
    import pandas as pd

    if not isinstance(data, pd.DataFrame | pd.Series):
        raise TypeError(
            f"data must be Characters, a DataFrame or a Series, not {type(data).__name__}. "
            "Use read_characters, read_traits or Characters.from_dict."
        )
    return list(map(str, data.index.tolist()))


def _rows_agree(data: Any, first: int, second: int) -> bool:
    if isinstance(data, Characters):
        return data.rows_agree(first, second)
    one, other = (data.iloc[[row]].reset_index(drop=True) for row in (first, second))
    return one.equals(other)


def _take_rows(data: Any, rows: np.ndarray, taxa: tuple[str, ...]) -> Any:
    if isinstance(data, Characters):
        return data.take_rows(rows, taxa)
    taken = data.reset_index(drop=True).reindex(rows)  # the label -1 is absent, so gives NaN
    return taken.set_axis(list(taxa)).rename_axis(index=data.index.name)
