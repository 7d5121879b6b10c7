"""A tree coloured by the rates of a clock."""

from typing import Any

from matplotlib.axes import Axes

from phylo_ppl.analyses import branch_rates, shift_probabilities
from phylo_ppl.analyses.draws import Draws, problem_of
from phylo_ppl.analyses.shifts import shift_sites
from phylo_ppl.data import Tree
from phylo_ppl.inference.problem import ModelFunction
from phylo_ppl.plots.trees import plot_tree


def plot_shifts(
    model: ModelFunction,
    idata: Draws,
    tree: Tree | None = None,
    data: Any = None,
    *,
    site: str | None = None,
    num_draws: int | None = None,
    progress_bar: bool = True,
    **options: Any,
) -> Axes:
    """Colour each branch by its mean rate under any clock, and mark where a local clock shifts.

    The first arguments are those of `branch_rates`, and `options` those of `plot_tree`.
    """
    problem = problem_of(model, idata, tree, data)
    draws: Any = {"num_draws": num_draws, "progress_bar": progress_bar}
    defaults: dict[str, Any] = {"log": True, "label": "Relative rate"}
    if len(problem.inspect(shift_sites)) == 1:
        marks = shift_probabilities(model, idata, tree, data, **draws)
        defaults |= {"marks": marks, "marks_label": "P(shift)"}
    rates = branch_rates(model, idata, tree, data, site=site, **draws)
    return plot_tree(problem.tree, rates, **defaults | options)
