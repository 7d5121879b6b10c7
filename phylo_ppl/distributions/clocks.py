"""Rates that differ between branches, for the argument `branch_rates` of any tree likelihood.

Each function returns one rate for each node, that of the branch above it. Those that take a
`name` draw a site of that name, so they are called inside a model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.arrays import Array, on_common_backend
from phylo_ppl.data.tree import check_tree
from phylo_ppl.distributions import checks
from phylo_ppl.distributions.branch_counts import BranchCounts
from phylo_ppl.distributions.checks import as_floats
from phylo_ppl.distributions.regimes import Clades, clade_regimes
from phylo_ppl.kernels.inheritance import path_sums, shifted_rates

__all__ = ["autocorrelated", "by_clade", "local", "normalized", "shrinkage", "uncorrelated"]

_LARGEST_LOG_STEP = 6.0

_calls: ContextVar[list[tuple[Array, bool]] | None] = ContextVar("local_clocks", default=None)


def normalized(tree: Tree, branch_rates: Array) -> Array:
    """Scale rates to a mean of 1, weighted by the lengths of the branches."""
    _, lengths, rates = on_common_backend(tree.branch_lengths, as_floats(branch_rates))
    return rates * (lengths.sum() / (rates @ lengths))[..., None]


def checked_shifts(tree: Tree, shifts: Array, values: bool = True) -> Array:
    """Return shifts as floats, or refuse anything but a usable entry for each node."""
    check_tree(tree)
    shifts = as_floats(shifts)
    if shifts.shape[-1:] != (tree.num_nodes,):
        raise DataError(
            f"shifts has shape {shifts.shape}, but needs an entry for each of the tree's "
            f"{tree.num_nodes} nodes: the rate of a shift on the branch above it, or 0 for none."
        )
    checks.check_rate(shifts, "shifts", values)
    return shifts


@contextmanager
def calls_of_local() -> Iterator[list[tuple[Array, bool]]]:
    """Collect `shifts` and `multiply` of each local clock, which a model's trace may not show."""
    calls: list[tuple[Array, bool]] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def local(tree: Tree, shifts: Array, *, multiply: bool = False, normalize: bool = True) -> Array:
    """Return the rates of a local clock. The arguments are those of `RandomLocalClock`."""
    if (calls := _calls.get()) is not None:
        calls.append((shifts, multiply))
    shifts = checked_shifts(tree, shifts)
    tree.require_branch_lengths()
    inherit = partial(shifted_rates, tree.parent, multiply=multiply)
    rates = jnp.vectorize(inherit, signature="(n)->(n)")(shifts)
    return normalized(tree, rates) if normalize else rates


def by_clade(tree: Tree, clades: Clades, rates: Array, *, stem: bool = True) -> Array:
    """Give named clades their own rates, and the rest of the tree rate 1.

    Parameters
    ----------
    tree : Tree
    clades : sequence of sequences of str
        Each clade is the most recent common ancestor of some tips, with all its descendants.
        Within nested clades, the innermost decides.
    rates : array, shape (..., clades)
    stem : bool
        Whether the branch that leads to a clade has its rate.

    Examples
    --------
    >>> tree = Tree.from_newick("((A:1,B:1):1,C:2);")
    >>> by_clade(tree, [("A", "B")], [5.0]).tolist()
    [5.0, 5.0, 1.0, 5.0, 1.0]
    """
    regimes = clade_regimes(tree, clades, stem=stem)
    backend, rates, regimes = on_common_backend(as_floats(rates), regimes)
    rates = backend.atleast_1d(rates)
    if rates.shape[-1] != len(clades):
        raise DataError(f"rates has {rates.shape[-1]} entries for {len(clades)} clades.")
    checks.check_rate(rates, "rates")
    return backend.concatenate([backend.ones((*rates.shape[:-1], 1)), rates], -1)[..., regimes]


def uncorrelated(name: str, tree: Tree, sd: Array, *, changes: Array | None = None) -> Array:
    """Draw each branch's rate on its own from a lognormal of mean 1 (Drummond et al. 2006).

    `sd` is the standard deviation of the rates' logarithms. With many characters, give `changes`:
    roughly how many the data show in a unit of time, as one number or one for each node. It leaves
    the prior as it is, but adds the site ``{name}_counts``, with which NUTS mixes far better.
    """
    deviates = _deviates(name, tree)
    if changes is None:
        return jnp.exp(sd * deviates - sd**2 / 2)
    return jnp.exp(_counted(name, BranchCounts(tree, changes, sd**2, deviates, inherited=False)))


def autocorrelated(
    name: str, tree: Tree, variance: Array, *, changes: Array | None = None
) -> Array:
    """Let the log rate drift as Brownian motion, from 1 at the root (Thorne and Kishino 2002).

    `variance` is that of the log rate after one unit of time. A node's expected rate is its
    parent's, and a branch has the mean of the rates at its two ends. `changes` is as for
    `uncorrelated`.
    """
    variances, deviates = variance * tree.branch_lengths, _deviates(name, tree)
    if changes is None:
        # The root of 0 has no derivative.
        logs = path_sums(tree.parent, jnp.sqrt(variances + 1e-300) * deviates - variances / 2)
    else:
        logs = _counted(name, BranchCounts(tree, changes, variances, deviates, inherited=True))
    at_nodes = jnp.exp(logs)
    return (at_nodes + at_nodes[tree.parent]) / 2


def _counted(name: str, counts: BranchCounts) -> Array:
    return counts.log_rates(numpyro.sample(f"{name}_counts", counts))


def shrinkage(name: str, tree: Tree, scale: Array) -> Array:
    """Let each branch multiply its parent's rate, nearly always by about 1: a smooth local clock.

    The log multiplier is ``scale x z exp(z^2 / 4)`` for a standard normal z, which has tails like
    Student's t with two degrees of freedom, and is then bent to stay within 6 of 0. NUTS can
    sample this alone. The rates are `normalized`.
    """
    deviates = jnp.clip(_deviates(name, tree), -30, 30)
    steps = scale * deviates * jnp.exp(deviates**2 / 4)
    steps /= jnp.hypot(1.0, steps / _LARGEST_LOG_STEP)
    return normalized(tree, jnp.exp(path_sums(tree.parent, steps)))


def _deviates(name: str, tree: Tree) -> Array:
    """Draw a standard normal for each branch, and append 0 for the root."""
    check_tree(tree)
    prior = dist.Normal(np.zeros(tree.num_nodes - 1)).to_event(1)
    return jnp.append(numpyro.sample(name, prior), 0.0)
