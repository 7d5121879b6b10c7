"""The likelihood of branching times under a skyline, and draws of them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from phylo_ppl.data.arrays import Array
from phylo_ppl.kernels.loops import stage
from phylo_ppl.kernels.skyline import (
    Skyline,
    growth_at,
    log_one_minus_exp,
    log_younger,
    node_age_quantile,
)

_SKYLINE_AXES = "(k),(k),(j),()"
# Ages are sums of branch lengths, so those of a zero-length branch's ends may differ this much.
_ROUNDING = 1e-9


class Branching(NamedTuple):
    """All that the likelihood needs of a tree. Entries with a count of 0 are padding."""

    ages: Array
    """Those of the nodes, the root's last."""
    splits: Array
    """How many splits each node stands for."""
    cutoff_ages: Array
    hidden_splits: Array
    """How many splits are known only to be younger than each cutoff age."""


def log_likelihood(skyline: Skyline, tree: Branching, conditioned: bool) -> Array:
    """Return the log-likelihood, for valid arguments without batch axes."""
    # An age without hidden splits may be 0, where the log of their chance has no gradient.
    cutoff_ages = jnp.where(tree.hidden_splits > 0, tree.cutoff_ages, tree.ages[-1])
    growth, size = growth_at(skyline, jnp.concatenate([tree.ages, cutoff_ages])), len(tree.ages)
    interval, net, log_size = (array[:size] for array in growth)
    log_survival = jnp.log(skyline.sampling_fraction) + net - log_size
    # The root's first split is given, and the lineage that leads to it counts as one more.
    is_root, given = np.arange(size) == size - 1, jnp.minimum(tree.splits[-1], 1)
    births = jnp.zeros(len(skyline.speciation)).at[interval].add(tree.splits - is_root * given)
    younger = log_one_minus_exp(jnp, -growth.log_size[size:])
    terms = [
        births * jnp.log(jnp.where(births > 0, skyline.speciation, 1.0)),
        (tree.splits + is_root) * (log_survival - log_size),
        tree.hidden_splits * jnp.where(tree.hidden_splits > 0, younger, 0.0),
    ]
    total = jnp.concatenate(terms).sum()
    return total - (1 + given) * log_survival[-1] if conditioned else total


def _is_valid(skyline: Skyline) -> Array:
    rates, fraction = jnp.stack([skyline.speciation, skyline.extinction]), skyline.sampling_fraction
    in_order = (jnp.diff(skyline.shift_ages, prepend=0.0) >= 0).all()
    return ((rates >= 0) & (rates < jnp.inf)).all() & in_order & (fraction > 0) & (fraction <= 1)


@jax.jit(static_argnames="conditioned")
def log_prob(skyline: Skyline, tree: Branching, parent: Array, conditioned: bool) -> Array:
    """Broadcast `log_likelihood`, with minus infinity for invalid arguments.

    `parent` is the position of each node's parent among the ages.
    """

    @stage
    @partial(jnp.vectorize, signature=f"{_SKYLINE_AXES},(n),(t)->()")
    def one(*arrays: Array) -> Array:
        skyline, (ages, cutoff_ages) = Skyline(*arrays[:4]), arrays[4:]
        slack = _ROUNDING * ages[-1]
        valid = _is_valid(skyline) & (ages >= -slack).all()
        valid &= (ages[parent] + slack >= ages[:-1]).all()
        if len(cutoff_ages):
            valid &= (skyline.sampling_fraction == 1) & (tree.hidden_splits >= 0).all()
        own = tree._replace(ages=jnp.maximum(ages, 0.0), cutoff_ages=cutoff_ages)
        return jnp.where(valid, log_likelihood(skyline, own, conditioned), -jnp.inf)

    return one(*skyline, tree.ages, tree.cutoff_ages)


@jax.jit(static_argnames="shape")
def draw_ages(
    key: Array, skyline: Skyline, ages: Array, youngest: Array, shape: tuple[int, ...]
) -> Array:
    """Redraw all ages but the last between it and `youngest`, keeping their order."""
    ranks = jnp.argsort(jnp.argsort(ages[:-1]))

    @partial(jnp.vectorize, signature=f"{_SKYLINE_AXES},(m)->(n)")
    def one(*arrays: Array) -> Array:
        skyline, uniforms = Skyline(*arrays[:4]), lax.sort(arrays[4])
        low, high = log_younger(skyline, jnp.stack([youngest, ages[-1]]))
        drawn = node_age_quantile(skyline, high + jnp.log1p((1 - uniforms) * jnp.expm1(low - high)))
        drawn = jnp.append(drawn.clip(youngest, ages[-1])[ranks], ages[-1])
        return jnp.where(_is_valid(skyline), drawn, jnp.nan)

    return one(*skyline, jax.random.uniform(key, (*shape, len(ranks))))
