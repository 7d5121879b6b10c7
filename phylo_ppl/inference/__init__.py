"""From any NumPyro model of a tree and data to labelled posterior draws."""

from phylo_ppl.inference.diagnostics import ConvergenceWarning, convergence_problems
from phylo_ppl.inference.evidence import MarginalLikelihood, marginal_likelihood
from phylo_ppl.inference.fitting import fit
from phylo_ppl.inference.gibbs_nuts import GibbsNUTS
from phylo_ppl.inference.labels import label_axes
from phylo_ppl.inference.liability_move import LiabilitySweeps
from phylo_ppl.inference.optimization import MaximumLikelihood, maximum_likelihood
from phylo_ppl.inference.reassignment import Reassignment
from phylo_ppl.inference.shifts import ShiftMove
from phylo_ppl.inference.skyline_move import SkylineMove
from phylo_ppl.inference.storage import inputs_of, load, load_maps, save

__all__ = [
    "ConvergenceWarning",
    "GibbsNUTS",
    "LiabilitySweeps",
    "MarginalLikelihood",
    "MaximumLikelihood",
    "Reassignment",
    "ShiftMove",
    "SkylineMove",
    "convergence_problems",
    "fit",
    "inputs_of",
    "label_axes",
    "load",
    "load_maps",
    "marginal_likelihood",
    "maximum_likelihood",
    "save",
]
