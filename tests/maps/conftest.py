import numpy as np
import pytest

from phylo_ppl import StochasticMaps, Tree
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.maps import Events

TREE = Tree.from_newick("[&R](((A:1,B:0.3,C:2):0.7,((D:0.5):0.4,E:0):1.2)95:0.5,(F:2,G:1):1):0.1;")
SPACE = StateSpace(("no", "yes"), ("slow", "fast"))


def random_maps(tree=TREE, space=SPACE, *, num_maps=12, characters=None, vary_lengths=False):
    """Maps that no model made, so that summaries and files are tested on their own."""
    rng, size = np.random.default_rng(7), len(space.names)
    roots, rows = rng.integers(size, size=num_maps * len(characters or [0])), []
    for history, root in enumerate(roots):
        states = {tree.root: root}
        for node in reversed(range(tree.root)):
            state = states[tree.parent[node]]
            for position in np.sort(rng.random(rng.poisson(tree.branch_lengths[node]))):
                rows.append(
                    (history, node, position, state, (state + rng.integers(1, size)) % size)
                )
                state = rows[-1][-1]
            states[node] = state
    scales = rng.uniform(0.5, 2, (num_maps, tree.num_nodes))
    return StochasticMaps.from_events(
        tree,
        space,
        roots,
        Events.of(*zip(*sorted(rows), strict=True)),
        draws={"chain": np.arange(2), "draw": np.arange(num_maps // 2)},
        batch={"character": characters} if characters else None,
        branch_lengths=tree.branch_lengths * scales if vary_lengths else None,
    )


@pytest.fixture
def make_maps():
    return random_maps


@pytest.fixture(params=[False, True], ids=["one tree", "lengths vary"])
def maps(request):
    return random_maps(vary_lengths=request.param)
