"""Bayesian models of trait evolution: tree likelihoods as NumPyro distributions."""

from phylo_ppl import _jax_setup

_jax_setup.configure()

from phylo_ppl import data, datasets, io, models
from phylo_ppl.analyses import (
    aic_table,
    ancestral_states,
    expected_changes,
    likelihood_ratio_test,
    rate_matrix,
    stochastic_maps,
)
from phylo_ppl.data import Characters, DataError, Tree, match
from phylo_ppl.distributions import (
    HiddenRates,
    Mk,
    PhyloCTMC,
    RandomLocalClock,
    RateShifts,
    clocks,
    rates,
)
from phylo_ppl.inference import (
    ConvergenceWarning,
    GibbsNUTS,
    MaximumLikelihood,
    convergence_problems,
    fit,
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
from phylo_ppl.simulation import simulate_tree

__all__ = [
    "Characters",
    "ConvergenceWarning",
    "DataError",
    "GibbsNUTS",
    "HiddenRates",
    "MaximumLikelihood",
    "Mk",
    "PhyloCTMC",
    "RandomLocalClock",
    "RateShifts",
    "StochasticMaps",
    "Tree",
    "aic_table",
    "ancestral_states",
    "clocks",
    "convergence_problems",
    "data",
    "datasets",
    "expected_changes",
    "fit",
    "inputs_of",
    "io",
    "label_axes",
    "likelihood_ratio_test",
    "load",
    "load_maps",
    "match",
    "maximum_likelihood",
    "models",
    "rate_matrix",
    "rates",
    "read_characters",
    "read_simmap",
    "read_traits",
    "read_tree",
    "read_trees",
    "save",
    "simulate_tree",
    "stochastic_maps",
    "write_annotated_tree",
    "write_characters",
    "write_csv",
    "write_map_summary",
    "write_simmap",
    "write_tree",
    "write_trees",
]
