"""Whether a trait drives diversification, judged against nulls in which something else does."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from phylo_ppl.analyses.selection import aic_table
from phylo_ppl.data import Characters, Tree
from phylo_ppl.data.characters import check_characters
from phylo_ppl.inference import MaximumLikelihood, maximum_likelihood
from phylo_ppl.models.priors import Model
from phylo_ppl.models.sse import bisse, character_independent, hisse

_CLEAR_GAP = 4.0
_FEWEST_STARTS_WITH_CLASSES = 60


@dataclass(frozen=True, repr=False, eq=False)
class DiversificationComparison:
    """Maximum-likelihood `fits` by name, and their `table` of AICs. Print it for the verdict."""

    fits: dict[str, MaximumLikelihood]
    table: pd.DataFrame

    @property
    def advantage(self) -> float:
        """The AIC of the best model without an effect of the trait, less that of the best with."""
        aics = self.table.groupby("trait_matters")["aic"].min()
        return float(aics[False] - aics[True])

    @property
    def favours_trait(self) -> bool:
        """Whether the `advantage` is over 4."""
        return self.advantage > _CLEAR_GAP

    @property
    def verdict(self) -> str:
        """What the table says, in words."""
        best = self.table.groupby("trait_matters")["aic"].idxmin()
        if self.favours_trait:
            return (
                f"{best[True]} beats every model in which the trait has no effect, by "
                f"{self.advantage:.1f} AIC units over {best[False]}. That shows an association. "
                "It is evidence of a cause only if the trait has arisen many times."
            )
        aic = self.table["aic"]
        outcome = "about as well as" if self.advantage > -_CLEAR_GAP else "better than"
        return (
            "These data do not show that the trait affects diversification: the "
            f"{best[False]} model, in which it has no effect, fits {outcome} {best[True]} "
            f"(AIC {aic[best[False]]:.1f} against {aic[best[True]]:.1f})."
        )

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.2f}'.format)}\n{self.verdict}"


def diversification_candidates(
    num_states: int = 2, *, with_hisse: bool = False, **options: Any
) -> dict[str, Model]:
    """Return the models of `compare_diversification` by name, to compare in any other way."""
    candidates = {
        "constant": bisse(varying=(), **options),
        "BiSSE" if num_states == 2 else "MuSSE": bisse(**options),
        f"CID-{num_states}": character_independent(num_states, **options),
    }
    if with_hisse:
        candidates["HiSSE"] = hisse(2, **options)
        candidates[f"CID-{2 * num_states}"] = character_independent(2 * num_states, **options)
    return candidates


def compare_diversification(
    tree: Tree,
    data: Characters,
    *,
    with_hisse: bool = False,
    num_starts: int | None = None,
    seed: int | None = 0,
    progress_bar: bool = True,
    **options: Any,
) -> DiversificationComparison:
    """Compare state-dependent diversification with constant rates and with a matching null.

    Against constant rates alone, BiSSE often finds effects of neutral traits (Rabosky & Goldberg
    2015). The character-independent model has as many rates, tied to a hidden class instead.

    Parameters
    ----------
    tree : Tree
    data : Characters
    with_hisse : bool
        Whether to add HiSSE and the null that matches it.
    num_starts, seed, progress_bar
        As for `maximum_likelihood`. By default a model with hidden classes gets at least 60 starts.
    **options
        For every model: `sampling_fraction` and the others of `models.bisse`.
    """
    check_characters(data)

    def best(model: Model) -> MaximumLikelihood:
        search: dict[str, Any] = {"num_starts": num_starts, "seed": seed}
        # Most starts can agree on a low maximum, and a null left there would favour the trait.
        if "switch_rate" in model.defaults:
            search["min_starts"] = _FEWEST_STARTS_WITH_CLASSES
        return maximum_likelihood(model, tree, data, progress_bar=progress_bar, **search)

    candidates = diversification_candidates(data.num_states, with_hisse=with_hisse, **options)
    fits = {name: best(model) for name, model in candidates.items()}
    table = aic_table(fits)
    table.insert(0, "trait_matters", table.index.str.endswith("SSE"))
    return DiversificationComparison(fits, table)
