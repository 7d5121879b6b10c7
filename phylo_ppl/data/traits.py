"""Tables of traits: pandas objects indexed by taxon."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from phylo_ppl.data.errors import DataError, excerpt
from phylo_ppl.data.matching import match
from phylo_ppl.data.tree import Tree

if TYPE_CHECKING:
    import pandas as pd


def is_table(value: object) -> bool:
    """Say whether a value is a pandas DataFrame or Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def in_tip_order(tree: Tree, table: Any) -> Any:
    """Return a table with a row for each tip, or raise the errors of `match`."""
    return table if tuple(table.index.tolist()) == tree.tip_names else match(tree, table)[1]


def describe_column(column: "pd.Series") -> str:
    """Return a phrase such as "column 'mass'"."""
    return "the trait" if column.name is None else f"column {excerpt(str(column.name))}"


def column_values(column: "pd.Series") -> np.ndarray:
    """Return a column as floats, NaN for missing; text is an error that names its place."""
    import pandas as pd

    is_numeric = column.dtype.kind in "fiub"
    numbers = column if is_numeric else pd.to_numeric(column.astype(object), errors="coerce")
    values = numbers.to_numpy(dtype=float, na_value=np.nan)
    if not is_numeric and (is_text := np.isnan(values) & column.notna().to_numpy()).any():
        row = is_text.argmax()
        raise DataError(
            f"In {describe_column(column)}, {excerpt(str(column.index[row]))} has the text "
            f"{excerpt(str(column.iloc[row]))} where a number is needed. Correct it, or leave the "
            "cell empty if it is missing."
        )
    if np.isinf(values).any():
        raise DataError(
            f"In {describe_column(column)}, {excerpt(str(column.index[np.isinf(values).argmax()]))} "
            "is infinite. Is it the logarithm of 0? Use NaN if it is missing."
        )
    return values


def tip_values(tree: Tree, table: Any) -> np.ndarray:
    """Return a Series as floats of shape (tips,), or a DataFrame as (tips, columns)."""
    table = in_tip_order(tree, table)
    if table.ndim == 1:
        return column_values(table)
    return np.stack([column_values(column) for _, column in table.items()], axis=-1)


def require_variation(values: np.ndarray, description: str) -> None:
    """Refuse a trait that has fewer than two different values."""
    known = values[~np.isnan(values)]
    if not len(known):
        raise DataError(f"There are no values in {description}.")
    if np.ptp(known) <= 4 * np.finfo(float).eps * np.abs(known).max():
        raise DataError(
            f"Every value of {description} is {known[0]:g}. A constant trait has no evolution to "
            "estimate: leave it out."
        )
