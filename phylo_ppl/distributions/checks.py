"""Errors for bad arguments of the distributions.

Shapes are always checked. Values are checked if they are concrete and `values` is true.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array, is_traced
from phylo_ppl.data.errors import DataError, excerpt

_ROOT_SUM_TOLERANCE = 1e-5


def as_floats(values: Any) -> Array:
    """Convert numbers, nested lists or arrays, staying in NumPy unless something is traced."""
    backend = jnp if is_traced(*jax.tree.leaves(values)) else np
    return backend.asarray(values, dtype=float)


def checks_values(options: dict[str, Any]) -> bool:
    """Say whether a distribution that gets these keywords checks the values of its arguments."""
    chosen = options.get("validate_args")
    return getattr(Distribution, "_validate_args", True) if chosen is None else chosen


def _require_usable(values: Array, describe: Callable[[tuple[int, ...]], str], remedy: str) -> None:
    """Refuse the first entry that is negative, infinite or NaN."""
    values = np.asarray(values)
    faults = np.argwhere(~(np.isfinite(values) & (values >= 0)))
    if len(faults):
        index = tuple(faults[0].tolist())
        raise DataError(f"{describe(index)} is {values[index]:g}. {remedy}")


def _entry(name: str) -> Callable[[tuple[int, ...]], str]:
    return lambda index: f"{name}{list(index)}" if index else name


def check_rate(rate: Array, name: str, values: bool = True) -> None:
    """Refuse a rate, or an array of rates, that is negative or not finite."""
    if values and not is_traced(rate):
        _require_usable(rate, _entry(name), "A rate must be finite and at least 0.")


def check_rate_matrix(rates: Array, name: str, values: bool = True) -> None:
    """Refuse anything but square matrices with usable rates off the diagonal."""
    if rates.ndim < 2 or rates.shape[-1] != rates.shape[-2]:
        raise DataError(
            f"{name} has shape {rates.shape}, but must be a square matrix whose entry [i, j] is "
            "the rate from i to j. The builders in phylo_ppl.rates make one from a list of rates."
        )
    if values and not is_traced(rates):
        check_rate(np.where(np.eye(rates.shape[-1], dtype=bool), 0, rates), name)


def common_batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Broadcast the batch shapes of named arguments."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise DataError(f"The batch shapes {shapes} do not broadcast.") from None


def check_branch_rates(branch_rates: Array, tree: Tree, values: bool) -> None:
    """Refuse anything but a usable rate for each node."""
    if branch_rates.shape[-1:] != (tree.num_nodes,):
        raise DataError(
            f"branch_rates has shape {branch_rates.shape}, but its last axis must have one entry "
            f"for each of the tree's {tree.num_nodes} nodes. The root's comes last and is ignored."
        )
    if values and not is_traced(branch_rates):
        name = "node {}".format if is_traced(tree.parent) else tree.describe_node
        _require_usable(
            np.asarray(branch_rates)[..., :-1],
            lambda index: f"{_entry('branch_rates')(index)}, above {name(index[-1])},",
            "A rate must be finite and at least 0.",
        )


def check_root(root: Array, sizes: set[int], values: bool) -> None:
    """Refuse anything but probabilities over one of the given numbers of states."""
    if root.ndim == 0 or root.shape[-1] not in sizes:
        raise DataError(
            f"root has shape {root.shape}, but needs {' or '.join(map(str, sorted(sizes)))} "
            'probabilities. To fix the root in a state, give that state 1; or use "flat".'
        )
    if values and not is_traced(root):
        _require_probabilities(root, "root")


def check_frequencies(frequencies: Array, size: int, values: bool = True) -> None:
    """Refuse anything but a frequency above 0 for each state."""
    if frequencies.shape[-1:] != (size,):
        raise DataError(f"frequencies has shape {frequencies.shape}, but there are {size} states.")
    if values and not is_traced(frequencies):
        _require_probabilities(frequencies, "frequencies")
        if not np.all(frequencies):
            raise DataError("frequencies has a 0. Leave out a state that never occurs.")


def _require_probabilities(values: Array, name: str) -> None:
    _require_usable(values, _entry(name), "A probability must lie between 0 and 1.")
    totals = np.ravel(np.sum(np.asarray(values), -1))
    worst = totals[np.abs(totals - 1).argmax()]
    if abs(worst - 1) > _ROOT_SUM_TOLERANCE:
        raise DataError(f"{name} sums to {worst:g}. Divide it by its sum to get probabilities.")


def check_one_closed_class(rates: Array) -> None:
    """Refuse a chain whose stationary distribution is not unique."""
    if is_traced(rates):
        return
    size = rates.shape[-1]
    reaches = (np.asarray(rates) > 0) | np.eye(size, dtype=bool)
    for _ in range(size.bit_length()):
        reaches = reaches @ reaches
    if not reaches.all(-2).any(-1).all():
        raise DataError(
            'root="stationary" needs one stationary distribution, but these rates have several '
            "closed classes: sets of states that can never be left. Give a root distribution "
            'instead, as root="flat" or as probabilities.'
        )


def check_tips(tips: Array, tree: Tree, num_states: int, values: bool) -> None:
    """Refuse anything but a usable likelihood for each tip and state."""
    if tips.ndim < 2 or tips.shape[-2] != tree.num_tips:
        raise DataError(
            f"The observed value has shape {tips.shape}, but the tree and rates need "
            f"({tree.num_tips}, {num_states}): a row for each tip. Pass obs=data.tips(tree)."
        )
    if tips.shape[-1] != num_states:
        raise DataError(
            f"The data have {tips.shape[-1]} states, but rates is for {num_states}. Resize the "
            "rate matrix, declare the data's states with data.with_states(...), or, if the extra "
            "states are hidden classes, use HiddenRates."
        )
    if values and not is_traced(tips):
        _require_usable(
            tips,
            lambda index: f"The value of {excerpt(tree.tip_names[index[-2]])} in state {index[-1]}",
            "Give 1 for each state that a tip may be in and 0 for the others; all 1 if missing.",
        )


def check_finite(values: Array, name: str, spread: bool = False) -> None:
    """Refuse concrete values that are not finite; as a `spread`, also those below zero."""
    if is_traced(values):
        return
    values = np.asarray(values)
    usable = np.isfinite(values) & (values >= 0) if spread else np.isfinite(values)
    if not usable.all():
        index = np.argwhere(~usable)[0].tolist()
        raise DataError(
            f"{name}{index or ''} is {values[tuple(index)]:g}, but must be finite"
            f"{' and at least 0' if spread else ''}."
        )
