"""The marginal probability of each state at each node."""

from typing import Any

import numpy as np
import xarray as xr
from jax import Array

from phylo_ppl.analyses.draws import Draws
from phylo_ppl.analyses.posterior import ChainPosterior
from phylo_ppl.data import Tree
from phylo_ppl.data.labelling import Hidden, fold_states, node_coords, shown_space
from phylo_ppl.inference.problem import ModelFunction
from phylo_ppl.kernels.process import Process, marginals


def ancestral_states(
    model: ModelFunction,
    idata: Draws,
    tree: Tree | None = None,
    data: Any = None,
    *,
    site: str | None = None,
    hidden: Hidden = "show",
    per_draw: bool = False,
    num_draws: int | None = None,
    progress_bar: bool = True,
) -> xr.DataArray:
    """Return the posterior probability of each state at each node, tips included.

    At each draw the probabilities are exact, given all the tips; they are then averaged over the
    draws. A tip with missing or ambiguous data gets a posterior like any ancestor.

    Parameters
    ----------
    model : callable
        The model that was fitted. Any model with a `PhyloCTMC` site will do.
    idata : xarray.DataTree, numpyro.infer.MCMC or dict
        The result of `fit`; or a finished MCMC, its samples, or one value for each parameter.
    tree, data : optional
        Needed unless `idata` came from `fit`.
    site : str, optional
        Which site, if the model has several.
    hidden : {"show", "sum"}
        Whether hidden classes are told apart, as in "yes (slow)", or summed out.
    per_draw : bool
        Keep the dimensions `chain` and `draw`. This takes memory in proportion to both.
    num_draws : int, optional
        Use this many draws, evenly spaced. By default all.
    progress_bar : bool
        Whether to show one if the work takes over two seconds.

    Returns
    -------
    xarray.DataArray
        With dimensions `node` and `state`, after `character` if there are several.

    Examples
    --------
    >>> import phylo_ppl as pp
    >>> tree = pp.Tree.from_newick("((A:1,B:1):1,(C:1,D:1):1);")
    >>> trait = pp.Characters.from_dict({"A": "red", "B": "red", "C": "blue", "D": "red"})
    >>> states = pp.ancestral_states(pp.models.mk("equal"), {"rate": 0.1}, tree, trait)
    >>> states.sel(node=tree.mrca("A", "D"), state="red").round(3).item()
    0.901
    """
    posterior = ChainPosterior.find(model, idata, tree, data, site, num_draws)
    space = shown_space(posterior.space, hidden)

    def probabilities(process: Process, tips: Array, _: Array) -> Array:
        return fold_states(marginals(process, tips), len(space.names))

    draws = posterior.draws if per_draw else {}
    sizes = [
        *map(len, posterior.batch.values()),
        posterior.problem.tree.num_nodes,
        len(space.names),
    ]
    result = np.zeros([posterior.num_draws if per_draw else 1, *sizes])
    done = 0
    for batch in posterior.map(probabilities, "ancestral states", progress_bar):
        total = batch.sum(0)
        if np.isnan(total).any():
            raise posterior.impossible_draw(done + int(np.nonzero(np.isnan(batch))[0][0]))
        if per_draw:
            result[done : done + len(batch)] = batch
        else:
            result += total
        done += len(batch)
    return xr.DataArray(
        result.reshape(*map(len, draws.values()), *sizes) if per_draw else result[0] / done,
        {**draws, **posterior.batch, **node_coords(posterior.problem.tree), **space.coords()},
        [*draws, *posterior.batch, "node", "state"],
        name="probability",
    )
