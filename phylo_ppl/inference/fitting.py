"""`fit`: from a model, a tree and data to a posterior in ArviZ's layout."""

import secrets
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import xarray as xr

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.errors import check_count, unknown_name
from phylo_ppl.inference import chains, packing, pointwise
from phylo_ppl.inference.diagnostics import ConvergenceWarning, convergence_problems
from phylo_ppl.inference.kernel import Settings
from phylo_ppl.inference.labels import parameter_groups, site_axes
from phylo_ppl.inference.parallel import Report, in_threads, progress
from phylo_ppl.inference.problem import ModelFunction, Problem, Trace, is_latent, stored_name
from phylo_ppl.inference.storage import FORMAT_VERSION, input_groups
from phylo_ppl.inference.symmetry import in_standard_order

# A dense mass matrix learns correlations, but needs more warm-up as the parameters grow.
_MOST_FOR_DENSE_MASS = 20


def fit(
    model: ModelFunction,
    tree: Tree,
    data: Any,
    *,
    num_samples: int = 1000,
    num_warmup: int = 1000,
    num_chains: int = 4,
    seed: int | None = None,
    progress_bar: bool = True,
    target_accept_prob: float | None = None,
    max_tree_depth: int = 10,
    dense_mass: bool | None = None,
    init_values: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    log_likelihood: bool = True,
) -> xr.DataTree:
    """Sample a model's posterior, running the chains side by side.

    NUTS samples the continuous sites. Discrete sites, such as rate shifts, get moves of their own.

    Parameters
    ----------
    model : callable
        A NumPyro function ``model(tree, data)``: one of `phylo_ppl.models`, or your own.
    tree : Tree
    data : Characters, array, or a dict, list or tuple of them
        The taxa of all characters must be the tree's tips; see `match`.
    num_samples, num_warmup : int
        The draws to keep from each chain, and those spent on tuning before them.
    num_chains : int
    seed : int, optional
        The same seed gives the same draws. By default one is drawn, and kept in ``attrs["seed"]``.
    progress_bar : bool
    target_accept_prob, max_tree_depth, dense_mass
        As for `numpyro.infer.NUTS`. The mass matrix is dense by default up to 20 parameters.
        The target is 0.9, unless a ready-made model asks for more.
    init_values : dict or list of dict, optional
        The first values of any sites, for all chains or for each. By default they are dispersed
        as the prior is.
    log_likelihood : bool
        Whether to add the group that `az.loo` reads, up to 17 million values; see `leave_one_out`.

    Returns
    -------
    xarray.DataTree
        The groups `posterior` and `sample_stats` as ArviZ takes them, and the `tree` and `data`.

    Warns
    -----
    ConvergenceWarning
        If `convergence_problems` finds any.
    """
    for name, value, least in [
        ("num_samples", num_samples, 1),
        ("num_warmup", num_warmup, 0),
        ("num_chains", num_chains, 1),
        ("max_tree_depth", max_tree_depth, 1),
    ]:
        check_count(name, value, least)
    seed = chosen_seed(seed)
    problem = Problem.checked(model, tree, data)
    if getattr(model, "needs_root", True):
        tree.require_root()
    inputs = input_groups(problem.tree, problem.data)
    axes = site_axes(problem)
    _check_site_names(list(axes))
    given = _first_values(problem, init_values, num_chains)

    began = time.perf_counter()
    with progress("compiling", num_chains * (num_warmup + num_samples), progress_bar) as bar:
        density = chains.Density.of(problem)
        settings = sampler_settings(
            model, density, num_warmup, target_accept_prob, max_tree_depth, dense_mass
        )
        starts = chains.start_chains(density, settings, seed, given)
        bar.set_description("sampling")
        bar.reset()

        def run(start: Any, report: Report) -> Any:
            return chains.run_chain(density, settings, start, num_samples, report)

        results = list(in_threads(run, starts, bar))

    def by_chain(*parts: Any) -> Any:
        return packing.concatenate(parts).reshape(num_chains, *parts[0].shape)

    values, stats = jax.tree.map(by_chain, *results)
    values = in_standard_order(problem, values)

    draws = {"chain": np.arange(num_chains), "draw": np.arange(num_samples)}
    made = {
        "created_at": datetime.now(UTC).isoformat(),
        "format_version": FORMAT_VERSION,
        "model": describe_model(model),
        "sampler": " + ".join(dict.fromkeys([*(type(m).__name__ for m in density.moves), "NUTS"])),
        "seed": seed,
        **settings._asdict(),
        "dense_mass": int(settings.dense_mass),
        "seconds": time.perf_counter() - began,
        **{f"{package}_version": version(package) for package in ("phylo_ppl", "numpyro", "jax")},
    }
    groups = parameter_groups(axes, values, draws)
    groups["posterior"].attrs = made
    groups |= {
        "/": xr.Dataset(attrs=made),
        "sample_stats": xr.Dataset({n: (list(draws), stat) for n, stat in stats.items()}, draws),
    }
    if log_likelihood:
        groups |= pointwise.default_groups(problem, values, draws, progress_bar)
    idata = xr.DataTree.from_dict(groups | inputs)
    if problems := convergence_problems(idata):
        listed = "".join(f"\n- {problem}" for problem in problems)
        warnings.warn(f"This fit may not have converged.{listed}", ConvergenceWarning, stacklevel=2)
    return idata


def sampler_settings(
    model: ModelFunction,
    density: chains.Density,
    num_warmup: int,
    target_accept_prob: float | None,
    max_tree_depth: int = 10,
    dense_mass: bool | None = None,
) -> Settings:
    """Check the options of `fit`, and fill in those that depend on the model."""
    if target_accept_prob is None:
        target_accept_prob = float(getattr(model, "target_accept_prob", None) or 0.9)
    if not 0 < target_accept_prob < 1:
        raise DataError(f"target_accept_prob={target_accept_prob!r} must lie between 0 and 1.")
    if dense_mass is None:
        dense_mass = 1 < density.size <= _MOST_FOR_DENSE_MASS
    return Settings(num_warmup, target_accept_prob, max_tree_depth, dense_mass)


def describe_model(model: ModelFunction) -> str:
    """Return a function's name, or how a ready-made model prints."""
    return getattr(model, "__name__", None) or str(model)


def chosen_seed(seed: int | None) -> int:
    """Return the user's seed, or a fresh one."""
    if seed is None:
        return secrets.randbits(31)
    check_count("seed", seed, 0)
    return int(seed)


def _first_values(problem: Problem, init_values: Any, num_chains: int) -> list[dict[str, Any]]:
    if init_values is None:
        return [{}] * num_chains
    each = [init_values] * num_chains if isinstance(init_values, Mapping) else list(init_values)
    if len(each) != num_chains:
        raise DataError(f"init_values has {len(each)} entries for {num_chains} chains.")

    def read(trace: Trace) -> dict[str, Any]:
        return {n: jax.typeof(site["value"]) for n, site in trace.items() if is_latent(site)}

    sites = problem.inspect(read)

    def checked(name: str, value: Any) -> np.ndarray:
        if name not in sites:
            raise unknown_name("parameter in init_values", name, list(sites))
        if np.shape(value) not in ((), sites[name].shape):
            raise DataError(
                f"init_values[{name!r}] has shape {np.shape(value)}, but the site has "
                f"{sites[name].shape}."
            )
        return np.asarray(value, sites[name].dtype)

    return [{name: checked(name, value) for name, value in one.items()} for one in each]


def _check_site_names(names: list[str]) -> None:
    stored = ["chain", "draw", *map(stored_name, names)]
    for name in names:
        if stored.count(stored_name(name)) > 1:
            raise DataError(
                f"The name {stored_name(name)!r} is taken in the posterior. Rename {name!r}."
            )
