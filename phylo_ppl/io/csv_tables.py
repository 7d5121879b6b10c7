"""Writing results as CSV that a spreadsheet opens as data, never as formulas."""

import re
from typing import Any

import pandas as pd
import xarray as xr

from phylo_ppl.io.files import FilePath, write_text

_FORMULA = re.compile(r"\s*+[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+][0-9]++(?:\.[0-9]++)?")


def write_csv(table: pd.DataFrame | pd.Series | xr.DataArray | xr.Dataset, path: FilePath) -> None:
    """Save a table or any labelled result, with a row for each combination of its coordinates.

    A spreadsheet would run text that starts with `=`, `+`, `-` or `@` as a formula, so such text
    gets an apostrophe in front. A file with letters beyond ASCII starts with a byte-order mark,
    without which Excel garbles them. A name that ends in `.gz` is compressed.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "scores.csv"
    >>> write_csv(pd.DataFrame({"taxon": ["Pan", "=Homo"], "score": [0.5, -1.0]}), path)
    >>> path.read_text().split()
    ['taxon,score', 'Pan,0.5', "'=Homo,-1.0"]
    """
    if isinstance(table, xr.DataArray):
        table = table.to_dataset(name=table.name or "value")
    if isinstance(table, xr.Dataset):
        labels = [name for name in table.coords if name not in table.dims]
        table = table if table.dims else table.expand_dims("row")
        table = table.to_dataframe()[[*labels, *table.data_vars]]
    frame = pd.DataFrame(table)
    is_numbering = frame.index.names == [None] and frame.index.dtype.kind in "iu"
    frame = frame.reset_index(drop=is_numbering, allow_duplicates=True)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind not in "biufmM":
            codes, values = pd.factorize(column, use_na_sentinel=False)
            frame.isetitem(position, pd.Index(map(_as_text, values), dtype=object)[codes])
    text = frame.rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")
    write_text(path, text if text.isascii() else "\ufeff" + text)


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return "'" + cell if is_formula else cell
