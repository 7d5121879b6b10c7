"""Tree likelihoods as NumPyro distributions."""

from phylo_ppl.distributions import calibrations, clocks, rates
from phylo_ppl.distributions.assignments import RateAssignments
from phylo_ppl.distributions.birth_death import BirthDeath
from phylo_ppl.distributions.calibrations import Calibration
from phylo_ppl.distributions.ctmc import PhyloCTMC
from phylo_ppl.distributions.diffusions import (
    BrownianMotion,
    CorrelatedBrownianMotion,
    EarlyBurst,
    OrnsteinUhlenbeck,
    PagelLambda,
)
from phylo_ppl.distributions.families import HiddenRates, Mk
from phylo_ppl.distributions.fossilized import FossilizedBirthDeath
from phylo_ppl.distributions.lengths import BranchLengths
from phylo_ppl.distributions.matrices import PhyloMatrix
from phylo_ppl.distributions.morphology import Morphology
from phylo_ppl.distributions.normal import PhyloNormal
from phylo_ppl.distributions.regimes import clade_regimes
from phylo_ppl.distributions.shifts import RandomLocalClock, RateShifts
from phylo_ppl.distributions.skyline_shifts import SkylineShifts
from phylo_ppl.distributions.sse import SSE
from phylo_ppl.distributions.threshold import threshold_trait

__all__ = [
    "SSE",
    "BirthDeath",
    "BranchLengths",
    "BrownianMotion",
    "Calibration",
    "CorrelatedBrownianMotion",
    "EarlyBurst",
    "FossilizedBirthDeath",
    "HiddenRates",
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
    "calibrations",
    "clade_regimes",
    "clocks",
    "rates",
    "threshold_trait",
]
