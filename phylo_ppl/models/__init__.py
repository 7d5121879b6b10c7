"""Ready-made models. Each takes options and returns a NumPyro function ``model(tree, data)``."""

from phylo_ppl.models.discrete import hidden_rates, mk
from phylo_ppl.models.priors import Model, rate_scale

__all__ = ["Model", "hidden_rates", "mk", "rate_scale"]
