"""Models of a discrete trait whose overall rate may differ between branches.

All have the same parameters for the rate matrix, so that they differ in their clock alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from phylo_ppl.data import Characters, DataError, Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.clades import named_clades
from phylo_ppl.data.errors import check_choice
from phylo_ppl.distributions import PhyloCTMC, RandomLocalClock, RateShifts, clocks, rates
from phylo_ppl.inference.labels import label_axes
from phylo_ppl.kernels.stationary import stationary_distribution
from phylo_ppl.models.options import (
    check_structure,
    chosen_root,
    is_gain_and_loss,
    root_priors,
    shared_states,
    structure_index,
    transition_names,
)
from phylo_ppl.models.priors import FREQUENCIES, RATE, Default, Model, Prior, Sampler, describe_call

type _Clock = Callable[[Tree, Sampler], Callable[..., PhyloCTMC]]
"""Draws a clock's sites, and returns what makes the chain from `rates=` and `root=`."""

NUM_SHIFTS = Default(lambda *_: dist.Geometric(0.5), "Geometric(mean = 1)")
_RELATIVE = Default(
    lambda *_: dist.LogNormal(0.0, math.log(10)), "LogNormal(median = 1, sd = ln 10)"
)
_BRANCH_SD = Default(lambda *_: dist.Exponential(1.0), "Exponential(mean = 1)")
_STEP_SCALE = Default(
    lambda tree, _: dist.LogNormal(-math.log(tree.num_nodes - 1) / 2, 1.0),
    "LogNormal(median = 1 / sqrt(branches), sd = 1)",
)


def strict_clock(
    structure: str | ArrayLike = "all_different",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return `mk` with the parameters of the other clocks, to compare them with.

    `mean_rate` is the expected number of changes per unit of branch length, at the stationary
    frequencies; or at equal ones, if not every state leads to every other. `rate_shares` divides
    it among the free rates. These are recorded as `rate`, and for a binary trait the first (from
    the first state to the second) over the other as `asymmetry`. The arguments are those of `mk`.
    """
    return _model(
        "strict_clock", lambda tree, _: partial(PhyloCTMC, tree), {}, structure, root, priors
    )


def random_local_clock(
    structure: str | ArrayLike = "all_different",
    *,
    multiply: bool = False,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return a model in which the rate shifts on an unknown set of branches.

    The sites are those of `strict_clock`, with `mean_rate` averaged over the tree, and `shifts`.
    Its priors are set as `num_shifts` and `shift_rate`, the `count` and `rate` of `RateShifts`.

    Parameters
    ----------
    multiply : bool
        Whether a shift multiplies its parent's rate. By default it replaces it, as in BEAST.
    structure, root, priors
        As for `mk`.

    Examples
    --------
    >>> random_local_clock("equal", priors={"num_shifts": dist.Poisson(0.7)})
    random_local_clock(multiply=False, structure='equal', root='flat')
      mean_rate ~ LogNormal(median = sqrt(branches) / tree length, sd = ln 10)
      num_shifts ~ Poisson(rate=0.7)
      shift_rate ~ LogNormal(median = 1, sd = ln 10)
    """

    def clock(tree: Tree, sample: Sampler) -> Callable[..., PhyloCTMC]:
        shifts = sample("shifts", partial(RateShifts, tree), "num_shifts", "shift_rate")
        return partial(RandomLocalClock, tree, shifts=shifts, multiply=multiply)

    defaults = {"num_shifts": NUM_SHIFTS, "shift_rate": _RELATIVE}
    return _model("random_local_clock", clock, defaults, structure, root, priors, multiply=multiply)


def clade_clock(
    clades: Mapping[str, Sequence[str]],
    structure: str | ArrayLike = "all_different",
    *,
    stem: bool = True,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return a model in which named clades have their own rates.

    The sites are those of `strict_clock`, with `mean_rate` averaged over the tree, and
    `clade_rate`: each clade's rate over that of the rest of the tree.

    Parameters
    ----------
    clades : dict
        From a clade's name to tips that span it.
    stem : bool
        Whether the branch that leads to a clade has its rate.
    structure, root, priors
        As for `mk`.
    """
    if not (spans := named_clades(clades)):
        raise DataError('clades must name at least one, as in {"apes": ["Homo", "Hylobates"]}.')

    def clock(tree: Tree, sample: Sampler) -> Callable[..., PhyloCTMC]:
        own = sample("clade_rate", clade=list(spans))
        relative = clocks.by_clade(tree, spans, own, stem=stem)
        return partial(PhyloCTMC, tree, branch_rates=clocks.normalized(tree, relative))

    defaults = {"clade_rate": _RELATIVE}
    return _model(
        "clade_clock", clock, defaults, structure, root, priors, clades=list(spans), stem=stem
    )


def relaxed_clock(
    kind: str = "uncorrelated",
    structure: str | ArrayLike = "all_different",
    *,
    root: str | ArrayLike = "flat",
    priors: Mapping[str, Prior] | None = None,
) -> Model:
    """Return a model in which each branch has its own rate. It needs only NUTS.

    The sites are those of `strict_clock`, with `mean_rate` averaged over the tree, the standard
    normal `branch_deviates`, and `branch_sd` or `step_scale`.

    Parameters
    ----------
    kind : {"uncorrelated", "shrinkage"}
        Independent lognormal rates, or rates that are inherited and seldom change much; see
        `phylo_ppl.clocks`.
    structure, root, priors
        As for `mk`.
    """
    kinds: dict[str, tuple[Callable[..., Array], str, Default]] = {
        "uncorrelated": (clocks.uncorrelated, "branch_sd", _BRANCH_SD),
        "shrinkage": (clocks.shrinkage, "step_scale", _STEP_SCALE),
    }
    check_choice("kind", kind, list(kinds))
    draw, site, default = kinds[kind]

    def clock(tree: Tree, sample: Sampler) -> Callable[..., PhyloCTMC]:
        label_axes("branch_deviates", branch=range(tree.num_nodes - 1))
        relative = draw("branch_deviates", tree, sample(site))
        return partial(PhyloCTMC, tree, branch_rates=clocks.normalized(tree, relative))

    return _model("relaxed_clock", clock, {site: default}, structure, root, priors, kind=kind)


def _model(
    name: str,
    clock: _Clock,
    clock_priors: dict[str, Default],
    structure: str | ArrayLike,
    root: str | ArrayLike,
    priors: Mapping[str, Prior] | None,
    **shown: object,
) -> Model:
    check_structure(structure)

    def body(tree: Tree, data: Characters, sample: Sampler) -> None:
        states = shared_states(data)
        matrix = _rate_matrix(structure_index(structure, states), states, sample)
        chain = clock(tree, sample)(rates=matrix, root=chosen_root(root, states, sample))
        numpyro.sample("trait", chain, obs=data.tips(tree))

    has_one_rate = isinstance(structure, str) and structure == "equal"
    defaults = {"mean_rate": RATE} | ({} if has_one_rate else {"rate_shares": FREQUENCIES})
    return Model(
        describe_call(name, **shown, structure=structure, root=root),
        body,
        defaults | clock_priors | root_priors(root),
        dict(priors or {}),
    )


def _rate_matrix(index: np.ndarray, states: Sequence[str], sample: Sampler) -> Array:
    names, mean_rate = transition_names(index, states), sample("mean_rate")
    shares = sample("rate_shares", transition=names) if len(names) > 1 else jnp.ones(1)
    shape = rates.from_index(shares, index)
    if connected_components(index, connection="strong")[0] == 1:
        flow = stationary_distribution(shape) @ shape.sum(1)
    else:
        flow = shape.sum(1).mean()
    label_axes("rate", transition=names)
    free = numpyro.deterministic("rate", mean_rate * shares / flow)
    if is_gain_and_loss(index):
        numpyro.deterministic("asymmetry", shares[0] / shares[1])
    return rates.from_index(free, index)
