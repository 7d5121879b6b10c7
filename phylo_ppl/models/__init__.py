"""Ready-made models. Each takes options and returns a NumPyro function ``model(tree, data)``."""

from phylo_ppl.models.continuous import (
    brownian_motion,
    correlated_brownian_motion,
    early_burst,
    ornstein_uhlenbeck,
    pagel_lambda,
)
from phylo_ppl.models.discrete import hidden_rates, mk
from phylo_ppl.models.priors import Model, rate_scale
from phylo_ppl.models.regression import pgls
from phylo_ppl.models.thresholds import threshold

__all__ = [
    "Model",
    "brownian_motion",
    "correlated_brownian_motion",
    "early_burst",
    "hidden_rates",
    "mk",
    "ornstein_uhlenbeck",
    "pagel_lambda",
    "pgls",
    "rate_scale",
    "threshold",
]
