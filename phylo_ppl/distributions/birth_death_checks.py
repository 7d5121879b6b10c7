"""Errors for bad arguments of the birth-death processes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array, is_traced, on_common_backend
from phylo_ppl.data.errors import DataError, count
from phylo_ppl.data.lengths import ROUNDING
from phylo_ppl.data.tree import check_tree
from phylo_ppl.distributions.checks import as_floats, check_rate
from phylo_ppl.kernels.skyline import Skyline


def check_living(tree: Tree) -> None:
    """Refuse a tree with a tip that ends before the present by more than rounding."""
    check_tree(tree)
    tree.require_branch_lengths()
    if is_traced(tree.parent, tree.branch_lengths):
        return
    if tree.height == 0:
        raise DataError("Every branch has length 0. This model needs a dated tree.")
    if not tree.is_ultrametric:
        gaps = tree.ages[: tree.num_tips]
        others = int((gaps > ROUNDING * tree.height).sum()) - 1
        raise DataError(
            f"This model is for living species, but {tree.describe_node(int(gaps.argmax()))} ends "
            f"{gaps.max():.6g} before the present"
            f"{f', and so do {count(others, "other tip")}' if others else ''}. Drop fossils with "
            "tree.prune(drop=[...]), or repair rounding with tree.make_ultrametric(tolerance=...)."
        )


def check_sampling_fraction(fraction: Array, values: bool = True) -> None:
    """Refuse a fraction that is not above 0 and at most 1."""
    if values and not is_traced(fraction) and not np.all((fraction > 0) & (fraction <= 1)):
        raise DataError(
            f"sampling_fraction is {np.asarray(fraction).tolist()}, but must be above 0 and at "
            "most 1: the species in the tree divided by the living species of the clade."
        )


def as_skyline(
    speciation: Any, extinction: Any, shift_ages: Any, sampling_fraction: Any, values: bool = True
) -> Skyline:
    """Check the arguments, and give both rates a last axis over the intervals."""
    backend, shift_ages = on_common_backend(as_floats(shift_ages))
    shift_ages = backend.atleast_1d(shift_ages)
    in_order = is_traced(shift_ages) or np.all(np.diff(shift_ages, prepend=0) >= 0)
    if values and not in_order:
        raise DataError(
            f"shift_ages is {shift_ages.tolist()}, but must be ages before the present in rising "
            "order. Rates are listed in the same order: the youngest interval first."
        )
    if isinstance(sampling_fraction, Mapping):
        raise DataError("This model has no states, so sampling_fraction must be one number.")
    fraction = as_floats(sampling_fraction)
    check_sampling_fraction(fraction, values)
    size = shift_ages.shape[-1] + 1
    rates = [
        _by_interval(as_floats(rate), name, size, values)
        for name, rate in [("speciation", speciation), ("extinction", extinction)]
    ]
    return Skyline(rates[0], rates[1], shift_ages, fraction)


def _by_interval(rate: Array, name: str, size: int, values: bool) -> Array:
    if rate.shape[-1:] not in [(), (1,), (size,)]:
        raise DataError(
            f"{name} has {rate.shape[-1]} rates, but with {count(size - 1, 'shift')} in "
            f"shift_ages there must be {size}: one for each interval, youngest first."
        )
    check_rate(rate, name, values)
    backend, rate = on_common_backend(rate)
    return backend.broadcast_to(rate, (*rate.shape[:-1], size))
