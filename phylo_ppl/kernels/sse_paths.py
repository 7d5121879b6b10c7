"""Paths along branches when the state drives diversification.

A lineage is less likely to have been in a state whose offspring would have shown up in the tree,
so a path between known ends is no Markov bridge. Each branch that holds a change is halved under
the true law, and halves without a change are dropped, until no state gains or loses more than
0.1% of its weight within an interval. Bridges fill in what is left.
"""

import jax
import jax.numpy as jnp
import numpy as np

from phylo_ppl.data.arrays import Array
from phylo_ppl.kernels import paths
from phylo_ppl.kernels.flow import Flow, locate, log_stays_between, matrices_between

_SHORT = 1e-3
_INTERVALS_A_CALL = 512
_PADDED_PARTITIONS = 256


def draw_paths(
    flows: Flow,
    rates: np.ndarray,
    branches: paths.Branches,
    tops: np.ndarray,
    rng: np.random.Generator,
) -> paths.Jumps:
    """Do what `paths.draw_paths` does, for branches whose older ends have the ages `tops`.

    `flows` has a leading axis over histories, and `branches.matrix` counts the partitions of one
    history after another.
    """
    flow = _joined(flows)
    halvings = np.maximum(np.frexp(flow.pace[branches.matrix] * branches.time / _SHORT)[1], 0)
    branch, position = np.arange(len(tops)), np.zeros(len(tops))
    first, last = branches.first, branches.last
    flow = jax.device_put(flow)
    for level in range(halvings.max(initial=0)):
        share = 0.5**level
        long = np.flatnonzero(halvings[branch] > level)
        own = branch[long]
        older = tops[own] - position[long] * branches.time[own]
        columns = branches.matrix[own], older, share * branches.time[own], first[long], last[long]
        case = np.zeros(len(branch), int)
        case[long] = paths.choose(_in_chunks(flow, columns), rng)
        middle = np.select([case == 0, case == 1], [last, first], case - 2)
        has_change = np.c_[case != 1, case != 0]
        halves = (branch, branch), (position, position + share / 2), (first, middle), (middle, last)
        branch, position, first, last = (np.stack(pair, axis=1)[has_change] for pair in halves)
    shares = np.ldexp(1.0, -halvings[branch])
    short = paths.Branches(branches.matrix[branch], shares * branches.time[branch], first, last)
    jumps = paths.draw_paths(rates, short, rng)
    within = position[jumps.branch] + shares[jumps.branch] * jumps.position
    return jumps._replace(branch=branch[jumps.branch], position=within)


def _joined(flows: Flow) -> Flow:
    """Lay the histories' flows end to end, padded to one of few sizes, so as to compile little."""
    flows = jax.tree.map(np.asarray, flows)
    num_histories, num_partitions = flows.spans.shape
    used = np.isfinite(flows.edges[:, 1:])
    size = max(used.shape[1], 1 << int(used.sum()).bit_length())

    def by_step(array: Array, fill: float = 0.0) -> np.ndarray:
        return _padded(array[used], size, fill)

    def by_partition(array: Array) -> np.ndarray:
        rows = array.reshape(-1, *array.shape[2:])
        return _padded(rows, len(rows) + -len(rows) % _PADDED_PARTITIONS, 1.0)

    ends = flows.edges[:, 1:] + num_partitions * np.arange(num_histories)[:, None]
    parts = [
        *map(by_partition, (flows.spans, flows.net_rates, flows.pace)),
        np.append(0.0, by_step(ends, np.inf)),
        *map(by_step, (flows.forward, flows.backward, flows.births, flows.whole)),
        *map(by_step, (flows.log_scale, flows.earlier_births)),
    ]
    return Flow._make([*parts, flows.survival[0], flows.solved.all()])


def _padded(array: np.ndarray, length: int, fill: float) -> np.ndarray:
    return np.concatenate(
        [array, np.full((length - len(array), *array.shape[1:]), fill, array.dtype)]
    )


def _in_chunks(flow: Flow, columns: tuple[np.ndarray, ...]) -> np.ndarray:
    count = len(columns[0])
    length = count + -count % _INTERVALS_A_CALL
    chunks = (_padded(column, length, 0).reshape(-1, _INTERVALS_A_CALL) for column in columns)
    weights = [np.asarray(_midpoint_weights(flow, *chunk)) for chunk in zip(*chunks, strict=True)]
    return np.concatenate(weights)[:count] if weights else np.zeros((0, 1))


@jax.jit
def _midpoint_weights(
    flow: Flow, partition: Array, older: Array, length: Array, first: Array, last: Array
) -> Array:
    """Weigh a change in only the older half, only the younger, and both by the state between."""
    partition, ages = jnp.tile(partition, 2), jnp.concatenate([older, older - length / 2])
    half = jnp.tile(length / 2, 2)
    ends = locate(flow, partition, ages - half), locate(flow, partition, ages)
    matrices, log_scales = matrices_between(flow, *ends)
    stays = jnp.exp(log_stays_between(flow, partition, half, *ends) - log_scales[:, None])
    changes = jnp.maximum(matrices - stays[..., None] * np.eye(stays.shape[1]), 0.0)
    upper, lower = np.arange(len(ages)).reshape(2, -1)
    return jnp.c_[
        changes[upper, first, last] * stays[lower, last],
        stays[upper, first] * changes[lower, first, last],
        changes[upper, first] * changes[lower, :, last],
    ]
