"""Tree likelihoods as NumPyro distributions."""

from phylo_ppl.distributions import rates
from phylo_ppl.distributions.ctmc import PhyloCTMC
from phylo_ppl.distributions.families import HiddenRates, Mk

__all__ = ["HiddenRates", "Mk", "PhyloCTMC", "rates"]
