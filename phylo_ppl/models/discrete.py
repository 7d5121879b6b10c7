"""Models of one discrete character, or of several that share their rates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError, Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice, check_count
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.distributions import HiddenRates, Mk, PhyloCTMC, rates
from phylo_ppl.inference.labels import label_axes
from phylo_ppl.models.priors import FREQUENCIES, RATE, SPREAD, Default, Model, Prior, Sampler

_ROOTS = ("flat", "stationary", "fitzjohn", "estimated")


def mk(
    structure: str | ArrayLike = "all_different",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return a Markov model whose rates are the same all over the tree.

    Its sites are `rate`, with a labelled entry for each free rate, and `rf` if the root's
    frequencies are estimated.

    Parameters
    ----------
    structure : str or array
        "equal", "symmetric", "all_different", "ordered", "irreversible", or an index matrix;
        see `phylo_ppl.rates.index_matrix`.
    root : {"flat", "stationary", "fitzjohn", "estimated"} or array
        As for `PhyloCTMC`; "estimated" gives the root's frequencies a prior.
    priors : dict, optional
        For any site, a NumPyro distribution or a function from the tree to one.

    Examples
    --------
    >>> mk("ordered")
    mk(structure='ordered', root='flat')
      rate ~ LogNormal(median = sqrt(branches) / tree length, sd = ln 10)
    """
    _check_structure(structure)

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = _states(data)
        if isinstance(structure, str) and structure == "equal":
            chain: PhyloCTMC = Mk(
                tree, sample("rate"), len(states), root=_root(root, states, sample)
            )
        else:
            index = _index(structure, states)
            rate = sample("rate", transition=_transitions(index, states))
            chain = PhyloCTMC(tree, rates.from_index(rate, index), root=_root(root, states, sample))
        numpyro.sample("trait", chain, obs=data.tips(tree))

    title = f"mk(structure={_text(structure)}, root={_text(root)})"
    defaults = {"rate": RATE} | _root_prior(root)
    return Model(title, body, defaults, dict(priors or {}), target_accept_prob=0.95)


def hidden_rates(
    classes: int = 2,
    *,
    structure: str | ArrayLike = "all_different",
    switching: str = "ladder",
    root: str | ArrayLike = "estimated",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return the hidden-rates model of the RevBayes tutorial, for any states and classes.

    Each rate takes, in the classes, the bin medians of a lognormal distribution. So the classes
    run from slow to fast, and cannot swap labels. For a binary trait the sites are
    `rate_gain_median` and `rate_gain_sd` (first state to second), `rate_loss_median` and
    `rate_loss_sd`; for other structures `rate_median` and `rate_sd`, with a labelled entry for
    each rate. Then come `switch_slow_fast`, `switch_fast_slow` and the root frequencies `rf`.
    The rates in each class are recorded as `rate_gain` and `rate_loss`, or as `rate`.

    Parameters
    ----------
    classes : int
        The number of hidden classes, at least 2.
    structure : str or array
        The changes within a class, as for `mk`.
    switching : {"ladder", "all"}
        Whether a class changes to its neighbours only, or to any other. All switches to a faster
        class share one rate, and all to a slower one another.
    root, priors
        As for `mk`.
    """
    check_count("classes", classes, 2)
    check_choice("switching", switching, ("ladder", "all"))
    _check_structure(structure)
    names = _class_names(classes)

    def class_rates(site: str, sample: Sampler, **axes: Sequence[str]) -> Array:
        median, sd = sample(f"{site}_median", **axes), sample(f"{site}_sd", **axes)
        label_axes(site, **axes, rate_class=names)
        return numpyro.deterministic(site, rates.lognormal_classes(median, sd, classes))

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = _states(data)
        index = _index(structure, states)
        if _is_gain_and_loss(index):
            free = jnp.stack([class_rates("rate_gain", sample), class_rates("rate_loss", sample)])
        else:
            free = class_rates("rate", sample, transition=_transitions(index, states))
        faster, slower = sample("switch_slow_fast"), sample("switch_fast_slow")
        chain = HiddenRates(
            tree,
            rates.from_index(free.T, index),
            rates.ladder(faster, slower, classes, skip=switching == "all"),
            root=_root(root, StateSpace(states, names).names, sample),
            classes=names,
        )
        numpyro.sample("trait", chain, obs=data.tips(tree))

    defaults = {"switch_slow_fast": RATE, "switch_fast_slow": RATE} | _root_prior(root)
    for site, when in _rate_sites(structure).items():
        defaults[f"{site}_median"] = replace(RATE, when=when)
        defaults[f"{site}_sd"] = replace(SPREAD, when=when)
    options = f"structure={_text(structure)}, switching={switching!r}, root={_text(root)}"
    title, replaced = f"hidden_rates(classes={classes}, {options})", dict(priors or {})
    # The wide default spread reaches walls, where the data rule out a class that fast.
    is_wide = not any(site.endswith("_sd") for site in replaced)
    return Model(title, body, defaults, replaced, target_accept_prob=0.95 if is_wide else None)


def _is_gain_and_loss(index: np.ndarray) -> bool:
    return np.array_equal(index, [[0, 1], [2, 0]])


def _rate_sites(structure: str | ArrayLike) -> dict[str, str]:
    """Return the sites that the class rates may have, each with the data that have it."""
    named = isinstance(structure, str)
    if not _is_gain_and_loss(_index(structure, "01") if named else rates.checked_index(structure)):
        return {"rate": ""}
    binary = dict.fromkeys(["rate_gain", "rate_loss"], "with two states" if named else "")
    return binary | ({"rate": "with more states"} if named else {})


def _class_names(count: int) -> tuple[str, ...]:
    middle = ["medium"] if count == 3 else [f"medium {number}" for number in range(1, count - 1)]
    return "slow", *middle, "fast"


def _states(data: Characters) -> tuple[str, ...]:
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


def _check_structure(structure: str | ArrayLike) -> None:
    if isinstance(structure, str):
        check_choice("structure", structure, rates.STRUCTURES)
    elif not rates.checked_index(structure).any():
        raise DataError("The index matrix allows no change. Number at least one rate.")


def _index(structure: str | ArrayLike, states: Sequence[str]) -> np.ndarray:
    if isinstance(structure, str):
        return rates.index_matrix(structure, len(states))
    index = rates.checked_index(structure)
    if len(index) != len(states):
        raise DataError(
            f"The index matrix in structure= is for {len(index)} states, but the data have "
            f"{len(states)}: {', '.join(states)}. Resize it, or use data.with_states([...])."
        )
    return index


def _transitions(index: np.ndarray, states: Sequence[str]) -> list[str]:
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


def _root_prior(root: str | ArrayLike) -> dict[str, Default]:
    if isinstance(root, str):
        check_choice("root", root, _ROOTS)
    return {"rf": FREQUENCIES} if _is_estimated(root) else {}


def _root(root: str | ArrayLike, states: Sequence[str], sample: Sampler) -> Array:
    return sample("rf", state=states) if _is_estimated(root) else root


def _text(option: str | ArrayLike) -> str:
    return repr(option if isinstance(option, str) else np.asarray(option).tolist())
