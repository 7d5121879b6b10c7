"""Labels that a model can swap without changing its posterior, such as those of hidden classes."""

from collections.abc import Callable

import numpy as np

from phylo_ppl.inference.problem import Problem

type Values = dict[str, np.ndarray]
type Relabelling = Callable[[Values, Values], Values]
"""``relabel(values, carried)`` finds the standard order of each draw of `values`, and returns
`carried`, which has the same shapes, in that order. Any leading axes are draws."""


def relabelling(problem: Problem) -> Relabelling | None:
    """Return the model's way to put its labels in order, if they can be swapped."""
    find = getattr(problem.model, "relabelling", None)
    return None if find is None else find(problem.tree, problem.data)


def in_standard_order(problem: Problem, values: Values, carried: Values | None = None) -> Values:
    """Relabel draws, so that chains in mirror images of one mode agree."""
    carried = values if carried is None else carried
    relabel = relabelling(problem)
    return carried if relabel is None else relabel(values, carried)
