"""Models of one discrete character, or of several that share their rates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpyro
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice, check_count
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.distributions import HiddenRates, Mk, PhyloCTMC, rates
from phylo_ppl.inference.labels import label_axes
from phylo_ppl.models.options import (
    check_structure,
    chosen_root,
    is_gain_and_loss,
    root_priors,
    shared_states,
    structure_index,
    transition_names,
)
from phylo_ppl.models.priors import RATE, SPREAD, Model, Prior, Sampler, describe_call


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
    check_structure(structure)

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        if isinstance(structure, str) and structure == "equal":
            chain: PhyloCTMC = Mk(
                tree, sample("rate"), len(states), root=chosen_root(root, states, sample)
            )
        else:
            index = structure_index(structure, states)
            rate = sample("rate", transition=transition_names(index, states))
            chain = PhyloCTMC(
                tree, rates.from_index(rate, index), root=chosen_root(root, states, sample)
            )
        numpyro.sample("trait", chain, obs=data.tips(tree))

    title = describe_call("mk", structure=structure, root=root)
    defaults = {"rate": RATE} | root_priors(root)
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
    check_structure(structure)
    names = _class_names(classes)

    def class_rates(site: str, sample: Sampler, **axes: Sequence[str]) -> Array:
        median, sd = sample(f"{site}_median", **axes), sample(f"{site}_sd", **axes)
        label_axes(site, **axes, rate_class=names)
        return numpyro.deterministic(site, rates.lognormal_classes(median, sd, classes))

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        index = structure_index(structure, states)
        if is_gain_and_loss(index):
            free = jnp.stack([class_rates("rate_gain", sample), class_rates("rate_loss", sample)])
        else:
            free = class_rates("rate", sample, transition=transition_names(index, states))
        faster, slower = sample("switch_slow_fast"), sample("switch_fast_slow")
        chain = HiddenRates(
            tree,
            rates.from_index(free.T, index),
            rates.ladder(faster, slower, classes, skip=switching == "all"),
            root=chosen_root(root, StateSpace(states, names).names, sample),
            classes=names,
        )
        numpyro.sample("trait", chain, obs=data.tips(tree))

    defaults = {"switch_slow_fast": RATE, "switch_fast_slow": RATE} | root_priors(root)
    for site, when in _rate_sites(structure).items():
        defaults[f"{site}_median"] = replace(RATE, when=when)
        defaults[f"{site}_sd"] = replace(SPREAD, when=when)
    title = describe_call(
        "hidden_rates", classes=classes, structure=structure, switching=switching, root=root
    )
    replaced = dict(priors or {})
    # The wide default spread reaches walls, where the data rule out a class that fast.
    is_wide = not any(site.endswith("_sd") for site in replaced)
    return Model(title, body, defaults, replaced, target_accept_prob=0.95 if is_wide else None)


def _rate_sites(structure: str | ArrayLike) -> dict[str, str]:
    """Return the sites that the class rates may have, each with the data that have it."""
    named = isinstance(structure, str)
    if not is_gain_and_loss(
        structure_index(structure, "01") if named else rates.checked_index(structure)
    ):
        return {"rate": ""}
    binary = dict.fromkeys(["rate_gain", "rate_loss"], "with two states" if named else "")
    return binary | ({"rate": "with more states"} if named else {})


def _class_names(count: int) -> tuple[str, ...]:
    middle = ["medium"] if count == 3 else [f"medium {number}" for number in range(1, count - 1)]
    return "slow", *middle, "fast"
