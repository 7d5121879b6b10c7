"""Bayesian models of trait evolution: tree likelihoods as NumPyro distributions."""

from phylo_ppl import _jax_setup

_jax_setup.configure()

from phylo_ppl import data, datasets, io, models
from phylo_ppl.analyses import aic_table, ancestral_states, likelihood_ratio_test, rate_matrix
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
    maximum_likelihood,
    save,
)
from phylo_ppl.io import (
    read_characters,
    read_traits,
    read_tree,
    read_trees,
    write_characters,
    write_tree,
    write_trees,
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
    "Tree",
    "aic_table",
    "ancestral_states",
    "clocks",
    "convergence_problems",
    "data",
    "datasets",
    "fit",
    "inputs_of",
    "io",
    "label_axes",
    "likelihood_ratio_test",
    "load",
    "match",
    "maximum_likelihood",
    "models",
    "rate_matrix",
    "rates",
    "read_characters",
    "read_traits",
    "read_tree",
    "read_trees",
    "save",
    "simulate_tree",
    "write_characters",
    "write_tree",
    "write_trees",
]
