"""A tree and a trait that drives its diversification, simulated together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError, Tree
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.distributions.sse import SSE
from phylo_ppl.maps import Events, StochasticMaps
from phylo_ppl.simulation.birth_death import Seed, check_size, numbered_tips
from phylo_ppl.simulation.lineages import Clade, grow_clade


class SimulatedClade(NamedTuple):
    """The tree of the sampled species, their observed states, and the trait's true history."""

    tree: Tree
    trait: Characters
    history: StochasticMaps


def simulate_sse(
    speciation: ArrayLike,
    extinction: ArrayLike,
    rates: ArrayLike,
    *,
    num_tips: int | None = None,
    age: float | None = None,
    sampling_fraction: ArrayLike = 1,
    root: str | ArrayLike = "flat",
    states: Sequence[str] | None = None,
    classes: int | Sequence[str] = 1,
    seed: Seed = None,
) -> SimulatedClade:
    """Simulate a clade under the model of `SSE`, starting again whenever it dies out.

    Parameters
    ----------
    speciation, extinction, rates, sampling_fraction, root, states, classes
        As for `SSE`, without batch axes.
    age : float, optional
        The age of the root, both of whose lineages leave sampled species. This is exactly the
        law of ``SSE(..., condition="survival")``.
    num_tips : int, optional
        In place of `age`: grow the clade from one lineage, in a state drawn from `root`, and stop
        just before it would first have more sampled species than this.
    seed : int or numpy.random.Generator, optional

    Examples
    --------
    >>> tree, trait, history = simulate_sse([0.1, 0.3], 0.03, [[0, 0.02], [0.02, 0]], num_tips=50)
    >>> tree.num_tips, trait.states, history.changes().shape
    (50, ('0', '1'), (1, 1, 2, 2))
    """
    check_size(num_tips, age)
    if num_tips is not None and age is not None:
        raise DataError("simulate_sse takes num_tips= or age=, not both.")
    options = {"sampling_fraction": sampling_fraction, "root": root, "classes": classes}
    cherry = Tree.from_parents([2, 2, -1], [1, 1, 0], ["A", "B"])
    law = SSE(cherry, speciation, extinction, rates, states=states, **options)  # type: ignore[arg-type]
    law.require_distribution("nothing can be simulated from it")
    if law.batch_shape:
        raise DataError("simulate_sse takes one set of parameters, with no batch axes.")
    weights = _root_weights(law) * (1 if age is None else law.speciation[0])
    if not weights.any() or not law.speciation.any():
        raise DataError("Speciation is 0 in every state that the root may be in.")
    rng = np.random.default_rng(seed)
    clade = grow_clade(law, weights, num_tips, age, rng)
    names = law.states or tuple(map(str, range(law.event_shape[1])))
    return _reconstruct(clade, StateSpace(names, law.classes), rng)


def _root_weights(law: SSE) -> np.ndarray:
    root, size = law.process.root, law.rates.shape[-1]
    return np.ones(size) if root is None else np.tile(root, size // len(root))


def _reconstruct(clade: Clade, space: StateSpace, rng: np.random.Generator) -> SimulatedClade:
    """Join the segments into branches, each of which ends at a tip or at a split of the tree."""
    parent, state, start, end = clade
    segments = np.arange(len(parent))
    is_node = np.bincount(parent[1:], minlength=len(parent)) != 1
    is_top = is_node[parent] & (segments > 0)
    # Find the node below each segment, doubling the reach in each round.
    below = segments.copy()
    below[parent[1:]] = segments[1:]
    below[is_node] = segments[is_node]
    while not is_node[below].all():
        below = below[below]

    root, tops = below[0], segments[is_top][::-1]
    nodes = np.append(below[tops], root)
    number = np.empty_like(segments)
    number[nodes] = np.arange(len(nodes))
    names = numbered_tips((len(nodes) + 1) // 2, rng)
    # Each branch has its top segment for a length at first, which tells where the tree puts it.
    shape = Tree.from_parents(np.append(number[parent[tops]], -1), np.append(tops, 0), names)
    tops = np.asarray(shape.branch_lengths[:-1], int)
    nodes, lengths = below[tops], end[below[tops]] - start[tops]
    tree = shape.with_branch_lengths(np.append(lengths, 0))

    number[nodes] = np.arange(len(nodes))
    changed = segments[(state != state[parent]) & (segments > root)]
    changed = changed[number[below[changed]].argsort(kind="stable")]
    node = number[below[changed]]
    position = (start[changed] - start[tops[node]]) / lengths[node]
    events = Events.of(0 * node, node, position, state[parent[changed]], state[changed])
    observed = np.eye(len(space.observed))[state[nodes[: len(names)]] % len(space.observed)]
    trait = Characters.from_tips(tree, observed, states=space.observed)
    return SimulatedClade(
        tree, trait, StochasticMaps.from_events(tree, space, state[[root]], events)
    )
