"""Maximum likelihood for any model: its surface, the search over it, and the curvature on top."""

from phylo_ppl.inference.optimization.estimation import maximum_likelihood
from phylo_ppl.inference.optimization.result import MaximumLikelihood

__all__ = ["MaximumLikelihood", "maximum_likelihood"]
