"""What a posterior says about the history of a trait, for any model with a `PhyloCTMC` site."""

from phylo_ppl.analyses.ancestral import ancestral_states
from phylo_ppl.analyses.cross_validation import leave_one_out
from phylo_ppl.analyses.maps import expected_changes, stochastic_maps
from phylo_ppl.analyses.parsimony import no_common_mechanism, parsimony, parsimony_score
from phylo_ppl.analyses.rate_matrix import rate_matrix
from phylo_ppl.analyses.selection import aic_table, likelihood_ratio_test
from phylo_ppl.analyses.shifts import branch_rates, shift_probabilities, shift_table

__all__ = [
    "aic_table",
    "ancestral_states",
    "branch_rates",
    "expected_changes",
    "leave_one_out",
    "likelihood_ratio_test",
    "no_common_mechanism",
    "parsimony",
    "parsimony_score",
    "rate_matrix",
    "shift_probabilities",
    "shift_table",
    "stochastic_maps",
]
