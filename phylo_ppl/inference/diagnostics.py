"""Whether a fit has converged, in plain words."""

import numpy as np
import xarray as xr

from phylo_ppl.inference.packing import stored_entries

_LARGEST_RHAT = 1.01
_SMALLEST_ESS = 400
_FEWEST_DRAWS = 4
_MOST_JUDGED = 300
_LARGEST_SHIFT_GAP = 0.3


class ConvergenceWarning(UserWarning):
    """The draws of a fit may not represent the posterior."""


def convergence_problems(idata: xr.DataTree) -> list[str]:
    """Return what is wrong with a fit, and what to do about it; an empty list if nothing is.

    The checks are those of Vehtari et al. (2021): rank-normalised split R-hat at most 1.01, bulk
    and tail effective sample sizes of at least 400, and no divergent transition. Of a site with
    over 300 entries, the 300 that drift most are judged. Chains must also agree, to within 0.3,
    on each branch's probability of a rate shift.
    """
    stats = idata["sample_stats"].dataset
    if stats.sizes["draw"] < _FEWEST_DRAWS:
        return ["There are too few draws to judge convergence. Raise num_samples."]
    problems = []
    if divergent := int(stats["diverging"].sum()):
        problems.append(
            f"{divergent:,} of {stats['diverging'].size:,} transitions diverged, so part of the "
            "posterior may be missed. Raise target_accept_prob to 0.95 or 0.99, or narrow the "
            "priors of rates that the data cannot identify."
        )
    if (saturated := float(stats["reached_max_treedepth"].mean())) > 0.05:
        problems.append(
            f"{saturated:.0%} of the transitions were cut short, which makes sampling slow. "
            "Raise max_tree_depth, or reparameterise the model."
        )
    posterior = idata["posterior"].dataset
    if posterior.data_vars and stats["n_steps"].any() and _is_stuck(posterior):
        problems.append("A chain never moved. Raise num_warmup, or check the model's scale.")
    return problems + _placement_problems(idata) + _mixing_problems(posterior)


def _placement_problems(idata: xr.DataTree) -> list[str]:
    """Chains can agree on the number of shifts and on all parameters, but not on the branches."""
    problems = []
    for site, entries in stored_entries(idata).items():
        nodes = entries.values[..., 0].astype(int)
        chains = nodes if len(nodes) > 1 else np.array_split(nodes[0], 2)
        size = max(nodes.max(), 0) + 1
        shares = np.array([np.bincount(c[c >= 0], minlength=size) / len(c) for c in chains])
        node = np.ptp(shares, axis=0).argmax()
        if np.ptp(own := shares[:, node]) > _LARGEST_SHIFT_GAP:
            problems.append(
                f"The chains disagree about where {site!r} lie: the branch above node {node} has "
                f"one in {own.min():.0%} to {own.max():.0%} of their draws. Raise num_samples."
            )
    return problems


def _is_stuck(posterior: xr.Dataset) -> bool:
    moved = [np.ptp(v.values.astype(float), axis=1).reshape(len(v), -1) for v in posterior.values()]
    return not np.concatenate(moved, axis=1).any(1).all()


def _slowest(draws: np.ndarray) -> np.ndarray:
    """Of a site with very many entries, keep those whose mean drifts most along the chains."""
    if len(draws) <= _MOST_JUDGED:
        return draws
    stretches = np.array_split(draws, min(10, draws.shape[2]), axis=2)
    with np.errstate(all="ignore"):
        drift = np.var([part.mean(2) for part in stretches], axis=(0, 2)) / draws.var((1, 2))
    return draws[np.argsort(drift)[-_MOST_JUDGED:]]


def _mixing_problems(posterior: xr.Dataset) -> list[str]:
    from arviz_stats.base import array_stats

    worst_rhat, worst_ess = (0.0, ""), (np.inf, "")
    for name, variable in posterior.items():
        draws = np.moveaxis(variable.values.reshape(*variable.shape[:2], -1), -1, 0).astype(float)
        # Constants, such as the zeros of a rate matrix, have nothing to converge.
        draws = draws[(draws != draws[:, :1, :1]).any((1, 2)) & ~np.isnan(draws).any((1, 2))]
        if not len(draws):
            continue
        draws = _slowest(draws)
        # One chain is compared with itself, in halves.
        half = draws.shape[2] // 2
        split = draws if len(variable) > 1 else draws[..., : 2 * half].reshape(-1, 2, half)
        with np.errstate(all="ignore"):
            rhat = np.nan_to_num(array_stats.rhat(split), nan=1.0).max()
            bulk = array_stats.ess(draws, method="bulk")
            ess = np.fmin(bulk, array_stats.ess(draws, method="tail", prob=(0.05, 0.95))).min()
        worst_rhat = max(worst_rhat, (rhat, str(name)))
        worst_ess = min(worst_ess, (ess, str(name)))
    problems = []
    if worst_rhat[0] > _LARGEST_RHAT:
        problems.append(
            f"The chains disagree about {worst_rhat[1]!r} (R-hat {worst_rhat[0]:.3f}, above "
            f"{_LARGEST_RHAT}). Raise num_warmup and num_samples; if that does not help, the "
            "posterior may have several modes: look at az.plot_trace."
        )
    if worst_ess[0] < _SMALLEST_ESS:
        problems.append(
            f"The draws of {worst_ess[1]!r} are worth only {worst_ess[0]:.0f} independent ones, "
            f"fewer than {_SMALLEST_ESS}. Raise num_samples."
        )
    return problems
