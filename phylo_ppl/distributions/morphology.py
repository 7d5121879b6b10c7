"""Lewis's (2001) model for a matrix whose characters differ in their states and their order."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from phylo_ppl.data import Characters, DataError, Tree, ascertainment
from phylo_ppl.data.arrays import Array, is_traced
from phylo_ppl.data.characters import check_characters
from phylo_ppl.data.errors import list_some
from phylo_ppl.distributions import checks, rates
from phylo_ppl.distributions.checks import as_floats
from phylo_ppl.distributions.frequencies import frequency_classes
from phylo_ppl.distributions.matrices import PhyloMatrix
from phylo_ppl.kernels.matrices.packing import Chains


class Morphology(PhyloMatrix):
    """A `PhyloMatrix` in which each character has the states and the order that its data declare.

    Branch lengths are expected changes a character. An ordered character steps only to
    neighbouring states. By default all states are equally frequent (the Mk model).
    The batch axis is the characters. `rates` is that of the largest character without its order.

    Parameters
    ----------
    tree : Tree
    data : Characters
        They give the states, order, names and scored cells. Observe ``data.tips(tree)``.
    coding : str
        As for `PhyloMatrix`, but "variable" by default: constant characters are seldom recorded.
    frequencies : array, shape (states,), optional
        Unequal stationary frequencies, for characters that all have these states.
    concentration : float, optional
        For states whose labels are arbitrary: each unordered character has frequencies of its own,
        from a symmetric Dirichlet distribution. See `phylo_ppl.rates.frequency_classes`.
    num_frequency_classes : int
        Into how many classes that distribution is cut for a binary character.
    root : "stationary" or array, shape (states,)
        Frequencies other than the stationary ones make evolution directional, and the root matter.
    **options
        `rate_classes`, `scored`, `branch_rates` and `validate_args`, as for `PhyloMatrix`.

    Examples
    --------
    >>> import pandas as pd
    >>> tree = Tree.from_newick("((A:0.1,B:0.1):0.1,C:0.2);")
    >>> table = pd.DataFrame({"tail": [0, 0, 1], "teeth": [0, 1, 2]}, index=["A", "B", "C"])
    >>> data = Characters.from_pandas(table)
    >>> np.round(np.asarray(Morphology(tree, data).log_prob(data.tips(tree))), 3).tolist()
    [-1.311, -4.558]
    """

    pytree_data_fields = (*PhyloMatrix.pytree_data_fields, "frequencies", "concentration")
    pytree_aux_fields = (*PhyloMatrix.pytree_aux_fields, "kinds", "num_frequency_classes")

    def __init__(
        self,
        tree: Tree,
        data: Characters,
        *,
        coding: str = "variable",
        frequencies: Array | None = None,
        concentration: Array | None = None,
        num_frequency_classes: int = 5,
        root: str | Array = "stationary",
        **options: Any,
    ) -> None:
        check_characters(data)
        sizes = [len(states) for states in data.states_by_character]
        _check_sizes(data, sizes, coding, frequencies is not None or not isinstance(root, str))
        self.kinds = tuple((k, k > 2 and o) for k, o in zip(sizes, data.ordered, strict=True))
        self.frequencies = None if frequencies is None else as_floats(frequencies)
        self.concentration = None if concentration is None else as_floats(concentration)
        self.num_frequency_classes = num_frequency_classes
        size = data.num_states
        if self.frequencies is not None:
            if self.concentration is not None:
                raise DataError("Give either frequencies or concentration, not both.")
            checks.check_frequencies(self.frequencies, size, checks.checks_values(options))
        if options.get("scored") is None:
            options["scored"] = data.scored(tree)
        given = np.full(size, 1 / size) if self.frequencies is None else self.frequencies
        largest = rates.reversible(rates.equal(1.0, size), given)
        options = {"states": data.states, "names": data.names} | options
        super().__init__(tree, largest, coding=coding, root=root, **options)

    def _block(self) -> np.ndarray:
        places = {kind: place for place, kind in enumerate(sorted(set(self.kinds)))}
        return np.array([places[kind] for kind in self.kinds]).squeeze()

    def _blocks(self) -> list[Chains]:
        return [self._chains(*kind) for kind in sorted(set(self.kinds))]

    def _chains(self, size: int, is_ordered: bool) -> Chains:
        frequencies: Array = np.full((1, size), 1 / size)
        if self.frequencies is not None:
            frequencies = self.frequencies[None]
        elif self.concentration is not None and not is_ordered:
            frequencies = frequency_classes(self.concentration, size, self.num_frequency_classes)
        steps = rates.index_matrix("ordered" if is_ordered else "equal", size) > 0
        root = np.full(size, 1 / size) if self.root_rule == "flat" else self.root
        return Chains(
            rates.reversible(1.0 * steps, frequencies),
            frequencies if root is None else root * np.ones(frequencies.shape),
            is_fixed=not is_traced(frequencies, root),
            is_memoryless=not is_ordered,
            is_exchangeable=not is_ordered and self.frequencies is None and self.root is None,
        )

    def _has_valid_parameters(self) -> Array:
        is_valid = super()._has_valid_parameters()
        return (
            is_valid if self.concentration is None else is_valid & jnp.all(self.concentration > 0)
        )


def _check_sizes(data: Characters, sizes: list[int], coding: str, must_agree: bool) -> None:
    if single := [name for name, size in zip(data.names, sizes, strict=True) if size < 2]:
        if coding in ("variable", "informative"):
            raise ascertainment.contradiction(coding, single)
        raise DataError(
            f"Only one state is declared for {list_some(single)}. Declare the states that such a "
            "character could have had, with data.with_states(...)."
        )
    if must_agree and len(set(sizes)) > 1:
        fewest, most = data.names[np.argmin(sizes)], data.names[np.argmax(sizes)]
        raise DataError(
            f"Frequencies need characters with the same states, but {fewest!r} "
            f"has {min(sizes)} and {most!r} has {max(sizes)}. Select "
            "those of one size, or put them in different partitions."
        )
