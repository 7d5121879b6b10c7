"""What a posterior says about which rates are zero, and which are equal."""

from typing import Any

import numpy as np
import pandas as pd

from phylo_ppl.analyses.draws import Draws
from phylo_ppl.analyses.rate_matrix import rate_matrix
from phylo_ppl.data import DataError, Tree
from phylo_ppl.inference.problem import ModelFunction


def rate_probabilities(
    model: ModelFunction,
    idata: Draws,
    tree: Tree | None = None,
    data: Any = None,
    *,
    site: str | None = None,
) -> pd.DataFrame:
    """Summarize each change under a model whose rates may be zero or equal.

    The arguments are those of `ancestral_states`.

    Returns
    -------
    pandas.DataFrame
        For each change that ever has a rate, or whose reverse has: its `mean` rate; and the
        probabilities that it is `zero`, that it happens and its reverse does not (`irreversible`),
        and that both happen at one rate (`equal_to_reverse`).
    """
    forward, backward = _changes(model, idata, tree, data, site)
    return pd.DataFrame(
        {
            "mean": forward.mean(),
            "zero": (forward == 0).mean(),
            "irreversible": ((forward > 0) & (backward == 0)).mean(),
            "equal_to_reverse": ((forward > 0) & (forward == backward)).mean(),
        }
    )


def rate_structures(
    model: ModelFunction,
    idata: Draws,
    tree: Tree | None = None,
    data: Any = None,
    *,
    site: str | None = None,
) -> pd.DataFrame:
    """List the patterns of zero and equal rates that the draws have, most probable first.

    The arguments are those of `ancestral_states`.

    Returns
    -------
    pandas.DataFrame
        A column for each change, in which 0 is a rate of zero and equal numbers are equal rates,
        as in an index matrix; and the pattern's `probability`.
    """
    forward = _changes(model, idata, tree, data, site)[0]
    padded = np.pad(forward.to_numpy(), [(0, 0), (1, 0)])
    patterns = pd.DataFrame([pd.factorize(row)[0][1:] for row in padded], columns=forward.columns)
    return patterns.value_counts(normalize=True).rename("probability").reset_index()


def _changes(
    model: ModelFunction, idata: Draws, tree: Tree | None, data: Any, site: str | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rate of each change at each draw, and that of its reverse."""
    matrices = rate_matrix(model, idata, tree, data, site=site)
    if matrices.ndim > 4:
        raise DataError("Each character has its own rates here. Summarize rate_matrix instead.")
    states = matrices["from_state"].values
    draws = matrices.values.reshape(-1, len(states), len(states))
    starts, ends = np.nonzero((draws + draws.mT).any(0))
    names = [f"{states[start]} -> {states[end]}" for start, end in zip(starts, ends, strict=True)]
    return (
        pd.DataFrame(draws[:, starts, ends], columns=names),
        pd.DataFrame(draws[:, ends, starts], columns=names),
    )
