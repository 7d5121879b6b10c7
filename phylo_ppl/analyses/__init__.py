"""What a posterior says about the history of a trait, for any model with a `PhyloCTMC` site."""

from phylo_ppl.analyses.ancestral import ancestral_states
from phylo_ppl.analyses.rate_matrix import rate_matrix

__all__ = ["ancestral_states", "rate_matrix"]
