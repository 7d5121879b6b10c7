"""Tree likelihoods as NumPyro distributions."""

from phylo_ppl.distributions import clocks, rates
from phylo_ppl.distributions.ctmc import PhyloCTMC
from phylo_ppl.distributions.families import HiddenRates, Mk
from phylo_ppl.distributions.shifts import RandomLocalClock, RateShifts

__all__ = ["HiddenRates", "Mk", "PhyloCTMC", "RandomLocalClock", "RateShifts", "clocks", "rates"]
