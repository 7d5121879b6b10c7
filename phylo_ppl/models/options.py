"""The options that the models of discrete traits share: the free rates, and the root."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice
from phylo_ppl.distributions import rates
from phylo_ppl.models.priors import FREQUENCIES, Default, Sampler

_ROOTS = ("flat", "stationary", "fitzjohn", "estimated")


def is_gain_and_loss(index: np.ndarray) -> bool:
    """Say whether an index matrix gives a binary trait two rates."""
    return np.array_equal(index, [[0, 1], [2, 0]])


def shared_states(data: Characters) -> tuple[str, ...]:
    """Return the states of characters that are to share their rates."""
    if len(set(data.states_by_character)) > 1:
        raise DataError(
            "These characters have different states, so they cannot share rates. Choose one, as "
            f"in data[{data.names[0]!r}], or give them all the same states with data.with_states."
        )
    if data.num_states < 2:
        raise DataError(
            f"The data have only the state {data.states[0]!r}. Declare the others with "
            "data.with_states([...])."
        )
    return data.states


def check_structure(structure: str | ArrayLike) -> None:
    """Refuse anything but the name of a structure, or an index matrix with a rate in it."""
    if isinstance(structure, str):
        check_choice("structure", structure, rates.STRUCTURES)
    elif not rates.checked_index(structure).any():
        raise DataError("The index matrix allows no change. Number at least one rate.")


def structure_index(structure: str | ArrayLike, states: Sequence[str]) -> np.ndarray:
    """Return a structure's index matrix for these states."""
    if isinstance(structure, str):
        return rates.index_matrix(structure, len(states))
    index = rates.checked_index(structure)
    if len(index) != len(states):
        raise DataError(
            f"The index matrix in structure= is for {len(index)} states, but the data have "
            f"{len(states)}: {', '.join(states)}. Resize it, or use data.with_states([...])."
        )
    return index


def transition_names(index: np.ndarray, states: Sequence[str]) -> list[str]:
    """Name each free rate by the changes that it governs."""

    def name(number: int) -> str:
        changes = [
            f"{states[start]} {'<->' if index[end, start] == number else '->'} {states[end]}"
            for start, end in np.argwhere(index == number).tolist()
            if start < end or index[end, start] != number
        ]
        return (
            ", ".join(changes) if len(changes) <= 3 else f"{changes[0]} and {len(changes) - 1} more"
        )

    return [name(number + 1) for number in range(index.max())]


def _is_estimated(root: str | ArrayLike) -> bool:
    return isinstance(root, str) and root == "estimated"


def root_priors(root: str | ArrayLike) -> dict[str, Default]:
    """Check `root`, and return the default prior of its frequencies if they are estimated."""
    if isinstance(root, str):
        check_choice("root", root, _ROOTS)
    return {"rf": FREQUENCIES} if _is_estimated(root) else {}


def chosen_root(root: str | ArrayLike, states: Sequence[str], sample: Sampler) -> Array:
    """Return `root` as a distribution takes it, drawing its frequencies if need be."""
    return sample("rf", state=states) if _is_estimated(root) else root
