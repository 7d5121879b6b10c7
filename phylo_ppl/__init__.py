"""Bayesian models of trait evolution: tree likelihoods as NumPyro distributions."""

from phylo_ppl import _jax_setup

_jax_setup.configure()
