"""Named families of chains, each a rate matrix handed to `PhyloCTMC`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phylo_ppl.data import Tree
from phylo_ppl.data.arrays import Array
from phylo_ppl.data.errors import DataError
from phylo_ppl.distributions import checks, rates
from phylo_ppl.distributions.checks import as_floats
from phylo_ppl.distributions.ctmc import PhyloCTMC


class Mk(PhyloCTMC):
    """Lewis's (2001) Mk model: every change between `num_states` states has one rate.

    Parameters
    ----------
    tree : Tree
    rate : float or array
        The rate from any state to any one other, so a state is left at ``(num_states - 1) rate``.
    num_states : int
    **options
        `root`, `branch_rates`, `states` and `validate_args`, as for `PhyloCTMC`.

    Examples
    --------
    >>> import jax
    >>> tree = Tree.from_newick("((A:1,B:1):1,C:2);")
    >>> Mk(tree, 0.1, 4).sample(jax.random.key(0), (5,)).shape
    (5, 3, 4)
    """

    _equal_rates = True

    def __init__(self, tree: Tree, rate: Array, num_states: int, **options: Any) -> None:
        checks.check_rate(as_floats(rate), "rate", checks.checks_values(options))
        super().__init__(tree, rates.equal(rate, num_states), **options)


class HiddenRates(PhyloCTMC):
    """A trait whose rates depend on a hidden class, which itself evolves (Beaulieu et al. 2013).

    Values are over the observed states. The chain's index is ``observed + states x class``.

    Parameters
    ----------
    tree : Tree
    class_rates : array, shape (..., classes, states, states)
        The rate matrix of the observed states within each class.
    switch_rates : float or array, shape (..., classes, classes)
        The rate from each class to each other; one number connects all classes at that rate.
        For switching that depends on the observed state, see `phylo_ppl.rates.hidden`.
    classes : sequence of str, optional
        The names of the classes.
    **options
        `root`, `branch_rates`, `states` and `validate_args`, as for `PhyloCTMC`.

    Examples
    --------
    >>> tree = Tree.from_newick("((A:1,B:1):1,C:2);")
    >>> chain = HiddenRates(tree, rates.equal([0.01, 1.0], 2), 0.1, classes=["slow", "fast"])
    >>> chain.event_shape, chain.rates.shape
    ((3, 2), (4, 4))
    """

    def __init__(
        self,
        tree: Tree,
        class_rates: Array,
        switch_rates: Array,
        *,
        classes: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        class_rates, switch_rates = as_floats(class_rates), as_floats(switch_rates)
        checks.check_rate_matrix(class_rates, "class_rates", checks.checks_values(options))
        check = checks.check_rate_matrix if switch_rates.ndim else checks.check_rate
        check(switch_rates, "switch_rates", checks.checks_values(options))
        combined = rates.hidden(class_rates, switch_rates)
        num_classes = np.shape(class_rates)[-3]
        if classes is not None and len(classes) != num_classes:
            raise DataError(f"classes has {len(classes)} names, but class_rates has {num_classes}.")
        names = num_classes if classes is None else classes
        super().__init__(tree, combined, classes=names, **options)
