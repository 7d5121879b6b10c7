"""The density of the ages of a tree that has fossils among its tips and ancestors."""

from typing import Any, ClassVar

import numpy as np
from numpyro.distributions import Distribution, constraints

from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.arrays import Array, is_traced, on_common_backend
from phylo_ppl.data.errors import check_choice
from phylo_ppl.data.lengths import ROUNDING
from phylo_ppl.data.tree import check_tree
from phylo_ppl.distributions import checks
from phylo_ppl.distributions.birth_death_checks import check_sampling_fraction
from phylo_ppl.distributions.checks import as_floats
from phylo_ppl.kernels import fossilized as kernel

SAMPLINGS = ("random", "diversified")

# Ages are sums of branch lengths, so those of a zero-length branch's ends may differ this much.
_TOUCHING = 1e-12


class FossilizedBirthDeath(Distribution):
    """Birth and death at constant rates, with fossils found along the lineages (Stadler 2010).

    A value is the age of every node, as in ``tree.ages``. A tip older than 1e-4 of the root's age
    is a fossil. A one-child node, or a fossil tip as old as its parent, is a sampled ancestor.
    The density is that of an oriented tree without labels: no power of 2 and no factorial.

    Parameters
    ----------
    tree : Tree
        Only its topology is used. A polytomy counts as several splits at one time.
    speciation, extinction, fossilization : float or array
        Rates a lineage. Finding a fossil does not end the lineage.
    sampling_fraction : float or array
        The share of the living species that are in the tree.
    sampling : {"random", "diversified"}
        "diversified" takes the living tips to be chosen for the deepest splits: all others are
        younger than a cutoff, and no fossil is (Zhang et al. 2016).
    cutoff_age : float, optional
        That cutoff. By default 0.95 of the age of the youngest split or fossil, as in MrBayes.
    origin_age : float or array, optional
        When the process began, with one lineage. By default the root's age is given instead.
    condition : {"sampling", "survival", None}
        Divides by the probability that each first lineage leaves any sample, or a living one.
    validate_args : bool, optional
        As for `PhyloCTMC`.

    Examples
    --------
    >>> tree = Tree.from_newick("((A:2,Fossil:1):1,C:3);")
    >>> print(f"{FossilizedBirthDeath(tree, 0.5, 0.2, 0.1).log_prob(tree.ages):.4f}")
    -8.8042
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative, 1)
    pytree_data_fields = ("tree", "rates", "origin_age", "cutoff_age")
    pytree_aux_fields = ("sampling", "condition")

    def __init__(
        self,
        tree: Tree,
        speciation: Array,
        extinction: Array,
        fossilization: Array,
        *,
        sampling_fraction: Array = 1,
        sampling: str = "random",
        cutoff_age: Array | None = None,
        origin_age: Array | None = None,
        condition: str | None = "sampling",
        validate_args: bool | None = None,
    ) -> None:
        check_tree(tree)
        check_choice("sampling", sampling, SAMPLINGS)
        check_choice("condition", condition, ("sampling", "survival", None))
        if cutoff_age is not None and sampling == "random":
            raise DataError('cutoff_age belongs to sampling="diversified".')
        if validate_args is not None:
            self._validate_args = validate_args
        self.tree, self.sampling, self.condition = tree, sampling, condition
        given = speciation, extinction, fossilization, sampling_fraction
        self.rates = kernel.Rates(*map(as_floats, given))
        self.origin_age = None if origin_age is None else as_floats(origin_age)
        self.cutoff_age = None if cutoff_age is None else as_floats(cutoff_age)
        for name in kernel.Rates._fields[:3]:
            checks.check_rate(getattr(self.rates, name), name, self._validate_args)
        check_sampling_fraction(self.rates.sampling_fraction, self._validate_args)
        arrays = self.rates._asdict() | {"origin_age": origin_age, "cutoff_age": cutoff_age}
        shapes = {name: np.shape(array) for name, array in arrays.items() if array is not None}
        super().__init__(checks.common_batch_shape(shapes), (tree.num_nodes,))

    def log_prob(self, value: Array, intermediates: list[Any] | None = None) -> Array:
        """Return the log density; minus infinity if a node is older than its parent."""
        backend, ages, parent = on_common_backend(as_floats(value), self.tree.parent)
        if ages.shape[-1:] != self.event_shape:
            raise DataError(
                f"The observed value has shape {ages.shape}, but the tree has "
                f"{self.tree.num_nodes} nodes. Pass obs=tree.ages."
            )
        if not is_traced(ages) and np.isnan(ages).any():
            self.tree.require_branch_lengths()
        root, above = ages[..., -1:], ages[..., parent]
        is_fossil = (np.arange(len(parent)) < self.tree.num_tips) & (ages > ROUNDING * root)
        touches = abs(above - ages) <= _TOUCHING * root
        ages = backend.where(touches, backend.minimum(above, ages), ages)
        return self.log_prob_given(ages, is_fossil, is_fossil & touches)

    def log_prob_given(self, ages: Array, is_fossil: Array, is_ancestor: Array) -> Array:
        """Return the log density, where masks over the nodes say which tips are what."""
        samples = kernel.Samples(self.tree.parent, is_fossil, is_ancestor)
        diversified = self.sampling == "diversified"
        return kernel.log_prob(
            self.rates, samples, ages, self.origin_age, self.cutoff_age, diversified, self.condition
        )
