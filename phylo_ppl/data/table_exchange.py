"""A table of traits as an xarray Dataset that netCDF can hold, and back."""

import json
from typing import Any

import numpy as np
import xarray as xr


def _encode(label: Any) -> str:
    return json.dumps(label.item() if isinstance(label, np.generic) else label, default=str)


def _decode(text: str) -> Any:
    label = json.loads(text)
    return tuple(label) if isinstance(label, list) else label


def table_to_xarray(table: Any) -> xr.Dataset:
    """Store a DataFrame or a Series. Columns go by position, as netCDF bans some names."""
    import pandas as pd

    variables: dict[str, Any] = {}
    columns = [(table.name, table)] if table.ndim == 1 else table.items()
    for position, (name, column) in enumerate(columns):
        facts = {"label": _encode(name), "pandas_type": str(column.dtype)}
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
            variables[f"column_{position}"] = ("taxon", column.to_numpy(), facts)
            continue
        coded = pd.Categorical(column)
        levels = np.array([_encode(level) for level in coded.categories], dtype=str)
        facts["ordered"] = _encode(bool(coded.ordered))
        variables[f"column_{position}"] = ("taxon", coded.codes, facts)
        variables[f"levels_{position}"] = (f"level_{position}", levels)
    taxa = np.array(table.index, dtype=object)
    facts = {"table_ndim": str(table.ndim), "index_name": _encode(table.index.name)}
    return xr.Dataset(variables, {"taxon": taxa}, facts)


def table_from_xarray(dataset: xr.Dataset) -> Any:
    """Rebuild the table that `table_to_xarray` stored."""
    import pandas as pd

    taxa = pd.Index(dataset["taxon"].values.tolist(), name=_decode(dataset.attrs["index_name"]))
    columns = []
    for position in range(sum(str(name).startswith("column_") for name in dataset)):
        stored = dataset[f"column_{position}"]
        values = stored.values
        if "ordered" in stored.attrs:
            levels = [_decode(level) for level in dataset[f"levels_{position}"].values]
            values = pd.Categorical.from_codes(values, levels, _decode(stored.attrs["ordered"]))
        column = pd.Series(values, taxa, name=_decode(stored.attrs["label"]))
        columns.append(column.astype(stored.attrs["pandas_type"]))
    if dataset.attrs["table_ndim"] == "1":
        return columns[0]
    return pd.concat(columns, axis=1) if columns else pd.DataFrame(index=taxa)
