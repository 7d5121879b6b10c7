"""Marginal likelihoods of any model, by stepping stones from a reference to the posterior."""

from phylo_ppl.inference.evidence.estimation import MarginalLikelihood, marginal_likelihood

__all__ = ["MarginalLikelihood", "marginal_likelihood"]
