"""Averaging over which rates are zero or equal."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError, Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.distributions import PhyloCTMC, rates
from phylo_ppl.distributions.assignments import RateAssignments
from phylo_ppl.inference.labels import label_axes
from phylo_ppl.models.exchangeable import ExchangeableModel, sort_pool
from phylo_ppl.models.options import (
    check_structure,
    chosen_root,
    root_priors,
    shared_states,
    structure_index,
    transition_names,
)
from phylo_ppl.models.priors import RATE, Default, Model, Prior, Sampler, describe_call


def rate_averaging(
    structure: str | ArrayLike = "all_different",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return a Markov model that averages over which of its rates are zero, and which are equal.

    All such structures are equally probable beforehand (Pagel & Meade 2006). The sites are
    `assignment`, from `RateAssignments`, and `rate_pool`, the values that it picks from. The rates
    themselves are recorded as `rate`, and the number of distinct ones above zero as `num_rates`.
    Summarize a fit with `rate_probabilities` and `rate_structures`.

    Parameters
    ----------
    structure : str or array
        The largest model, as for `mk`.
    root, priors
        As for `mk`, except that the root cannot be "stationary".
    """
    check_structure(structure)

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        index = structure_index(structure, states)
        matrix = rates.from_index(averaged_rates(sample, transition_names(index, states)), index)
        chain = PhyloCTMC(tree, matrix, root=chosen_root(root, states, sample))
        numpyro.sample("trait", chain, obs=data.tips(tree))

    title = describe_call("rate_averaging", structure=structure, root=root)
    defaults = averaging_priors(root)
    return ExchangeableModel(title, body, defaults, dict(priors or {}), sorter=lambda _: sort_pool)


def averaging_priors(root: str | ArrayLike) -> dict[str, Default]:
    """Return the default priors of a model that calls `averaged_rates`."""
    if isinstance(root, str) and root == "stationary":
        raise DataError(
            'root="stationary" is not defined for every structure with rates of zero. Use "flat", '
            '"estimated" or probabilities.'
        )
    return {"rate_pool": RATE} | root_priors(root)


def averaged_rates(sample: Sampler, changes: Sequence[str]) -> Array:
    """Draw one rate for each change, any of which may be zero or shared."""
    labels = np.arange(1, len(changes) + 1)
    pool = sample("rate_pool", pool=labels.tolist())
    assignment = numpyro.sample("assignment", RateAssignments(len(changes)))
    label_axes("assignment", transition=changes)
    label_axes("rate", transition=changes)
    numpyro.deterministic("num_rates", (assignment[:, None] == labels).any(0).sum())
    return numpyro.deterministic("rate", jnp.append(0.0, pool)[assignment])
