"""Hidden classes with free rates, and two special cases: the precursor and the covarion."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError, Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import check_choice, check_count
from phylo_ppl.data.labelling import StateSpace, numbered_classes
from phylo_ppl.distributions import HiddenRates, PhyloCTMC, rates
from phylo_ppl.inference.symmetry import Relabelling
from phylo_ppl.models.exchangeable import ExchangeableModel, sort_classes
from phylo_ppl.models.options import (
    check_structure,
    chosen_root,
    root_priors,
    shared_states,
    structure_index,
    transition_names,
)
from phylo_ppl.models.priors import RATE, Model, Prior, Sampler, describe_call

_SWITCHING = {"current": "all_different", "2013": "ordered"}
_PRECURSOR_STRUCTURES = {
    "equal": [[0, 1, 0], [1, 0, 1], [0, 1, 0]],
    "symmetric": [[0, 1, 0], [1, 0, 2], [0, 2, 0]],
    "all_different": [[0, 1, 0], [2, 0, 3], [0, 4, 0]],
    "irreversible": [[0, 1, 0], [0, 0, 2], [0, 0, 0]],
}


def free_hidden_rates(
    classes: int = 2,
    *,
    form: str = "current",
    structure: str | ArrayLike = "all_different",
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return corHMM's hidden-rates model, in which each class has its own free rates.

    Its sites are `rate` (class, transition), `switch`, and `rf` if the root is estimated. Classes
    can swap labels, so results list them by the sum of their rates, slowest first; a ladder is
    turned so that its first class is slower than its last.

    Parameters
    ----------
    classes : int
        The number of hidden classes, K, at least 2.
    form : {"current", "2013"}
        "current": a class may switch to any other, whatever the observed state; ``K^2 + K`` rates
        for a binary trait. "2013" (Beaulieu et al.): only to its neighbours, at rates that depend
        on the observed state; ``6 K - 4`` rates.
    structure, root, priors
        As for `mk`. corHMM's own default root was "flat" in 2013, and is now "stationary".
    """
    check_count("classes", classes, 2)
    check_choice("form", str(form), list(_SWITCHING))
    check_structure(structure)
    form = str(form)

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        index = structure_index(structure, states)
        changes = transition_names(index, states)
        chain = free_classes(tree, sample, states, index, changes, classes, form, root)
        numpyro.sample("trait", chain, obs=data.tips(tree))

    return ExchangeableModel(
        describe_call(
            "free_hidden_rates", classes=classes, form=form, structure=structure, root=root
        ),
        body,
        {"rate": RATE, "switch": RATE} | root_priors(root),
        dict(priors or {}),
        sorter=lambda data: class_sorter(classes, form, root, data.num_states),
    )


def free_classes(
    tree: Tree,
    sample: Sampler,
    states: Sequence[str],
    index: np.ndarray,
    changes: Sequence[str],
    classes: int,
    form: str,
    root: str | ArrayLike,
) -> PhyloCTMC:
    """Draw the sites of `free_hidden_rates`, for the rates that an index matrix numbers."""
    names = numbered_classes(classes)
    switches = rates.index_matrix(_SWITCHING[form], classes)
    by_state = {"observed_state": states} if form == "2013" else {}
    rate = sample("rate", rate_class=names, transition=changes)
    switch = sample("switch", **by_state, class_transition=transition_names(switches, names))
    matrix = rates.hidden(
        rates.from_index(rate, index), rates.from_index(switch, switches), by_state=form == "2013"
    )
    weights = chosen_root(root, StateSpace(tuple(states), names).names, sample)
    return PhyloCTMC(tree, matrix, root=weights, states=states, classes=names)


def class_sorter(
    classes: int, form: str, root: str | ArrayLike, num_states: int
) -> Relabelling | None:
    """Return how to sort the classes of `free_classes`, unless the root tells them apart."""
    if not isinstance(root, str) and np.ptp(np.reshape(root, (-1, num_states)), axis=0).any():
        return None
    return sort_classes(rates.index_matrix(_SWITCHING[form], classes), is_ladder=form == "2013")


def precursor(
    structure: str = "symmetric",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return the precursor model (Marazzi et al. 2012): a trait arises only from a hidden state.

    A lineage steps between "absent", "precursor" and "present". The data's first state is the
    trait's absence, with or without the precursor. The sites are `rate`, and `rf` if the root is
    estimated. In results the classes are "no precursor" and "precursor".

    Parameters
    ----------
    structure : {"equal", "symmetric", "all_different", "irreversible"}
        One rate for all four steps; one for the precursor and one for the trait; four; or only
        the two gains.
    root : {"flat", "stationary", "estimated"} or array
        Over the three states, in the order above.
    priors
        As for `mk`.
    """
    check_choice("structure", structure, list(_PRECURSOR_STRUCTURES))
    if isinstance(root, str):
        check_choice("root", root, ("flat", "stationary", "estimated"))
    elif np.shape(root) != (3,):
        raise DataError("root needs three probabilities: absent, precursor and present.")
    steps, index = ("absent", "precursor", "present"), np.array(_PRECURSOR_STRUCTURES[structure])
    # The chain's state 1, the trait without its precursor, is never entered. It leads to
    # "present", so that the stationary distribution is unique, and loses the trait as that does,
    # so that a root which is spread over both classes, as in `root_sensitivity`, is "present".
    places = np.eye(4)[[0, 2, 3]]
    padded = (places.T @ index @ places).astype(int)
    padded[1, 2:] = padded[3, 2], 1

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        if len(shared_states(data)) != 2:
            raise DataError(
                f"The precursor model needs a trait that is absent or present, but the data have "
                f"the states {', '.join(data.states)}. Merge some with data.rename_states."
            )
        matrix = rates.from_index(sample("rate", transition=transition_names(index, steps)), padded)
        weights: Array = chosen_root(root, steps, sample)
        if not isinstance(weights, str):
            weights = weights @ places
        elif weights == "flat":
            weights = places.mean(0)
        chain = PhyloCTMC(tree, matrix, root=weights, classes=("no precursor", "precursor"))
        numpyro.sample("trait", chain, obs=data.tips(tree))

    title = describe_call("precursor", structure=structure, root=root)
    return Model(title, body, {"rate": RATE} | root_priors(root), dict(priors or {}))


def covarion(
    structure: str | ArrayLike = "all_different",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return the covarion model (Tuffley & Steel 1998): a trait changes only while it is "on".

    The sites are `rate`, `switch_on`, `switch_off`, and `rf` if the root is estimated. The
    arguments are those of `mk`.
    """
    check_structure(structure)
    names = ("off", "on")

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        index = structure_index(structure, states)
        when_on = rates.from_index(
            sample("rate", transition=transition_names(index, states)), index
        )
        chain = HiddenRates(
            tree,
            jnp.stack([jnp.zeros_like(when_on), when_on]),
            rates.ladder(sample("switch_on"), sample("switch_off"), 2),
            root=chosen_root(root, StateSpace(states, names).names, sample),
            classes=names,
        )
        numpyro.sample("trait", chain, obs=data.tips(tree))

    defaults = dict.fromkeys(["rate", "switch_on", "switch_off"], RATE) | root_priors(root)
    title = describe_call("covarion", structure=structure, root=root)
    return Model(title, body, defaults, dict(priors or {}))
