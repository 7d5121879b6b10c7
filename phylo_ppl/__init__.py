"""Bayesian models of trait evolution: tree likelihoods as NumPyro distributions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from phylo_ppl import _jax_setup

_jax_setup.configure()

from phylo_ppl import data, datasets, io, models
from phylo_ppl.analyses import (
    aic_table,
    ancestral_states,
    branch_rates,
    clade_changes,
    clade_states,
    clade_support,
    expected_changes,
    leave_one_out,
    likelihood_ratio_test,
    lineages_through_time,
    mcc_tree,
    no_common_mechanism,
    parsimony,
    parsimony_score,
    rate_matrix,
    rates_through_time,
    shift_clades,
    shift_probabilities,
    shift_table,
    skyline_search,
    skyline_test,
    stochastic_maps,
)
from phylo_ppl.data import Characters, DataError, Tree, match
from phylo_ppl.distributions import (
    SSE,
    BirthDeath,
    BranchLengths,
    BrownianMotion,
    CorrelatedBrownianMotion,
    EarlyBurst,
    HiddenRates,
    Mk,
    Morphology,
    OrnsteinUhlenbeck,
    PagelLambda,
    PhyloCTMC,
    PhyloMatrix,
    PhyloNormal,
    RandomLocalClock,
    RateShifts,
    SkylineShifts,
    clade_regimes,
    clocks,
    rates,
)
from phylo_ppl.inference import (
    ConvergenceWarning,
    Fits,
    GibbsNUTS,
    InterruptedWarning,
    MaximumLikelihood,
    TreeFits,
    convergence_problems,
    convergence_table,
    fit,
    fit_each,
    fit_trees,
    inputs_of,
    label_axes,
    load,
    load_maps,
    maximum_likelihood,
    save,
)
from phylo_ppl.io import (
    read_characters,
    read_traits,
    read_tree,
    read_trees,
    write_characters,
    write_csv,
    write_tree,
    write_trees,
)
from phylo_ppl.maps import (
    StochasticMaps,
    read_simmap,
    write_annotated_tree,
    write_map_summary,
    write_simmap,
)
from phylo_ppl.models import compare_diversification
from phylo_ppl.simulation import collapse_tree, simulate_sse, simulate_tree

if TYPE_CHECKING:
    from phylo_ppl.plots import (
        plot_changes,
        plot_changes_through_time,
        plot_lineages,
        plot_map,
        plot_maps,
        plot_pies,
        plot_rates,
        plot_rates_through_time,
        plot_shifts,
        plot_states,
        plot_trait,
        plot_traitgram,
        plot_tree,
    )
    from phylo_ppl.report import write_report
from phylo_ppl.analyses import (
    bayes_factors,
    posterior_predictive,
    predictive_checks,
    prior_predictive,
    rate_probabilities,
    rate_structures,
    root_sensitivity,
    warning_signs,
)
from phylo_ppl.analyses.contrasts import independent_contrasts
from phylo_ppl.analyses.regression import posterior_coefficients
from phylo_ppl.analyses.signal import phylogenetic_signal
from phylo_ppl.distributions import RateAssignments, threshold_trait
from phylo_ppl.inference import MarginalLikelihood, marginal_likelihood
from phylo_ppl.models.effects import phylogenetic_effect

__all__ = [
    "SSE",
    "BirthDeath",
    "BranchLengths",
    "BrownianMotion",
    "Characters",
    "ConvergenceWarning",
    "CorrelatedBrownianMotion",
    "DataError",
    "EarlyBurst",
    "Fits",
    "GibbsNUTS",
    "HiddenRates",
    "InterruptedWarning",
    "MarginalLikelihood",
    "MaximumLikelihood",
    "Mk",
    "Morphology",
    "OrnsteinUhlenbeck",
    "PagelLambda",
    "PhyloCTMC",
    "PhyloMatrix",
    "PhyloNormal",
    "RandomLocalClock",
    "RateAssignments",
    "RateShifts",
    "SkylineShifts",
    "StochasticMaps",
    "Tree",
    "TreeFits",
    "aic_table",
    "ancestral_states",
    "bayes_factors",
    "branch_rates",
    "clade_changes",
    "clade_regimes",
    "clade_states",
    "clade_support",
    "clocks",
    "collapse_tree",
    "compare_diversification",
    "convergence_problems",
    "convergence_table",
    "data",
    "datasets",
    "expected_changes",
    "fit",
    "fit_each",
    "fit_trees",
    "independent_contrasts",
    "inputs_of",
    "io",
    "label_axes",
    "leave_one_out",
    "likelihood_ratio_test",
    "lineages_through_time",
    "load",
    "load_maps",
    "marginal_likelihood",
    "match",
    "maximum_likelihood",
    "mcc_tree",
    "models",
    "no_common_mechanism",
    "parsimony",
    "parsimony_score",
    "phylogenetic_effect",
    "phylogenetic_signal",
    "plot_changes",
    "plot_changes_through_time",
    "plot_lineages",
    "plot_map",
    "plot_maps",
    "plot_pies",
    "plot_rates",
    "plot_rates_through_time",
    "plot_shifts",
    "plot_states",
    "plot_trait",
    "plot_traitgram",
    "plot_tree",
    "posterior_coefficients",
    "posterior_predictive",
    "predictive_checks",
    "prior_predictive",
    "rate_matrix",
    "rate_probabilities",
    "rate_structures",
    "rates",
    "rates_through_time",
    "read_characters",
    "read_simmap",
    "read_traits",
    "read_tree",
    "read_trees",
    "root_sensitivity",
    "save",
    "shift_clades",
    "shift_probabilities",
    "shift_table",
    "simulate_sse",
    "simulate_tree",
    "skyline_search",
    "skyline_test",
    "stochastic_maps",
    "threshold_trait",
    "warning_signs",
    "write_annotated_tree",
    "write_characters",
    "write_csv",
    "write_map_summary",
    "write_report",
    "write_simmap",
    "write_tree",
    "write_trees",
]


def __getattr__(name: str) -> Any:
    # Matplotlib is slow to import, so what needs it is loaded on first use.
    if name in __all__:
        module = "phylo_ppl.plots" if name.startswith("plot_") else "phylo_ppl.report"
        return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
