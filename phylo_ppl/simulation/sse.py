"""A tree and a trait that drives its diversification, simulated together, event by event."""

import bisect
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from phylo_ppl.data import Characters, DataError, Tree, limits
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.distributions.sse import SSE
from phylo_ppl.maps import Events, StochasticMaps
from phylo_ppl.simulation.birth_death import Seed, check_size, numbered_tips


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
    clade = _Clade(law, random.Random(int(rng.integers(2**62))))
    while not clade.grow(weights, num_tips, age):
        pass
    names = law.states or tuple(map(str, range(law.event_shape[1])))
    return clade.reconstruct(StateSpace(names, law.classes), rng)


def _root_weights(law: SSE) -> np.ndarray:
    root, size = law.process.root, law.rates.shape[-1]
    return np.ones(size) if root is None else np.tile(root, size // len(root))


class _Clade:
    """Lineages as segments, each of which ends at a split, a death or a change of state."""

    def __init__(self, law: SSE, rng: random.Random) -> None:
        changes = law.rates * (1 - np.eye(len(law.rates)))
        self.thresholds = np.c_[changes, law.extinction[0], law.speciation[0]].cumsum(1).tolist()
        self.fractions = law.sampling_fraction[0].tolist()
        self.rng, self.num_events = rng, 0

    def _begin(self, parent: int, state: int, luck: float) -> None:
        """Add a segment. A lineage is sampled if its luck is below its state's fraction."""
        self.living[state].append((len(self.segments), luck))
        self.segments.append((parent, state, self.time))
        self.num_sampled += luck < self.fractions[state]

    def grow(self, weights: np.ndarray, num_tips: int | None, age: float | None) -> bool:
        """Make one attempt, and say whether it gave the clade that was asked for."""
        rng, size = self.rng, len(weights)
        self.living: list[list[tuple[int, float]]] = [[] for _ in range(size)]
        self.segments: list[tuple[int, int, float]] = []
        self.time, self.num_sampled = 0.0, 0
        first = rng.choices(range(size), weights.tolist())[0]
        self.segments.append((-1, first, 0.0))
        for _ in range(1 if age is None else 2):
            self._begin(0, first, rng.random())
        while True:
            self.num_events += 1
            if self.num_events > limits.MAX_SIMULATED_EVENTS:
                what = "events in the simulation, which dies out too often or grows too large"
                limits.enforce("MAX_SIMULATED_EVENTS", self.num_events, what)
            hazards = [
                len(own) * row[-1] for own, row in zip(self.living, self.thresholds, strict=True)
            ]
            total = sum(hazards)
            self.time += rng.expovariate(total) if total else math.inf
            if self.time >= (age or math.inf):
                self.time = age or math.inf
                return age is not None and self._count_sampled_children()[0] == 2
            state = rng.choices(range(size), hazards)[0]
            own, row = self.living[state], self.thresholds[state]
            index, event = rng.randrange(len(own)), bisect.bisect(row, rng.random() * row[-1])
            segment, luck = own[index]
            offspring = [(event, luck)] if event < size else []
            if event > size:
                offspring = [(state, luck), (state, rng.random())]
            others = self.num_sampled - (luck < self.fractions[state])
            if others + sum(u < self.fractions[s] for s, u in offspring) > (num_tips or math.inf):
                return True
            own[index], self.num_sampled = own[-1], others
            own.pop()
            for child in offspring:
                self._begin(segment, *child)

    def _tips(self) -> list[int]:
        pairs = zip(self.living, self.fractions, strict=True)
        return [segment for own, fraction in pairs for segment, luck in own if luck < fraction]

    def _count_sampled_children(self) -> list[int]:
        counts = [0] * len(self.segments)
        for segment in self._tips():
            while (segment := self.segments[segment][0]) >= 0:
                counts[segment] += 1
                if counts[segment] > 1:
                    break
        return counts

    def reconstruct(self, space: StateSpace, rng: np.random.Generator) -> SimulatedClade:
        """Keep the sampled species and their ancestors."""
        counts, tips = self._count_sampled_children(), self._tips()
        ends = tips + [segment for segment, count in enumerate(counts) if count == 2]
        root, node_of = len(tips), {segment: node for node, segment in enumerate(ends)}
        split_time = {parent: start for parent, _, start in self.segments}
        parents, lengths, changes = [-1] * len(ends), [0.0] * len(ends), []
        for node, segment in enumerate(ends):
            end = split_time.get(segment, self.time)
            found: list[tuple[float, int, int]] = []
            while node != root:
                parent, state, start = self.segments[segment]
                if parent in node_of:
                    parents[node], lengths[node] = node_of[parent], end - start
                    changes += [(node, (t - start) / (end - start), *pair) for t, *pair in found]
                    break
                if self.segments[parent][1] != state:
                    found.append((start, self.segments[parent][1], state))
                segment = parent
        names = numbered_tips(len(tips), rng)
        tree = Tree.from_parents(parents, lengths, names)
        node, *columns = np.reshape(changes, (-1, 4)).T
        node = np.argsort(Tree.node_order(parents, names))[node.astype(int)]
        events = Events.of(0 * node, node, *columns).take(np.lexsort((columns[0], node)))
        observed = [space.observed[self.segments[tip][1] % len(space.observed)] for tip in tips]
        trait = Characters.from_dict(dict(sorted(zip(names, observed, strict=True))))
        root_state = np.array([self.segments[ends[root]][1]])
        history = StochasticMaps.from_events(tree, space, root_state, events)
        return SimulatedClade(tree, trait.with_states(space.observed), history)
