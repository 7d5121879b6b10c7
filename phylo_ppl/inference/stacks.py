"""Many fits as one `DataTree`. A group for each fit would make netCDF a hundred times slower.

The groups of one name and layout form a stack, along the dimension `fit`. A variable that is the
same all through a stack, as the data of a tree sample are, is stored once.
"""

import json
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from phylo_ppl.inference.fits import Fits, TreeFits

_FIT, _ATTRIBUTES = "fit_number", "fit_attributes"
_KINDS = {kind.dimension: kind for kind in (Fits, TreeFits)}


def stack(fits: Fits) -> xr.DataTree:
    """Return what `unstack` undoes."""
    alike: dict[tuple[str, Hashable], dict[int, xr.Dataset]] = defaultdict(dict)
    for number, fit in enumerate(fits):
        for node in fit.subtree:
            group = node.to_dataset(inherit=False)
            alike[node.path, _layout(group)][number] = group
    root = fits.attrs | {"fits_over": fits.dimension, "labels": json.dumps(fits.labels)}
    stacks = {"/": xr.Dataset(attrs=root)}
    for (path, _), groups in alike.items():
        name = path.strip("/").replace("/", ".") or "fit"
        stacks[f"{name}_{len(stacks)}" if name in stacks else name] = _stacked(path, groups)
    return xr.DataTree.from_dict(stacks)


def _layout(group: xr.Dataset) -> Hashable:
    variables = [(n, v.dims, v.shape, str(v.dtype), v.attrs) for n, v in group.variables.items()]
    return repr(variables), *(tuple(index) for index in group.indexes.values())


def _stacked(path: str, groups: dict[int, xr.Dataset]) -> xr.Dataset:
    first = next(iter(groups.values()))

    def variable(name: Any) -> xr.Variable:
        each = [group.variables[name] for group in groups.values()]
        if all(one.equals(each[0]) for one in each[1:]):
            return each[0]
        return xr.Variable((_FIT, *each[0].dims), np.stack(each), each[0].attrs)

    attributes = [json.dumps(group.attrs, default=np.generic.item) for group in groups.values()]
    return xr.Dataset(
        {name: variable(name) for name in first} | {_ATTRIBUTES: (_FIT, attributes)},
        {name: variable(name) for name in first.coords} | {_FIT: list(groups)},
        {"group": path},
    )


def is_stacked(stored: xr.DataTree) -> bool:
    """Say whether `stack` made a `DataTree`."""
    return "fits_over" in stored.attrs


def unstack(stored: xr.DataTree) -> Fits:
    """Return the fits of a stack."""
    attrs: dict[Any, Any] = dict(stored.attrs)
    kind, labels = _KINDS[attrs.pop("fits_over")], json.loads(attrs.pop("labels"))
    groups: list[dict[str, xr.Dataset]] = [{} for _ in labels]
    for child in stored.children.values():
        whole = child.to_dataset()
        for position, number in enumerate(whole[_FIT].values):
            group = whole.isel({_FIT: position}, drop=True).drop_vars(_ATTRIBUTES)
            group.attrs = json.loads(whole[_ATTRIBUTES].values[position])
            groups[number][whole.attrs["group"]] = group
    return kind(dict(zip(labels, map(xr.DataTree.from_dict, groups), strict=True)), attrs)
