"""Joint draws of the states at all nodes, from the prior or given the data."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phylo_ppl.kernels.loops import one_at_a_time, read, write
from phylo_ppl.kernels.walks import walk_down


def choose(weights: Array, uniforms: Array) -> Array:
    """Pick an index of the first axis in proportion to its weight; never one of weight zero."""
    earlier = np.tri(len(weights), dtype=bool).reshape(len(weights), -1, *[1] * uniforms.ndim)
    cumulative = jnp.where(earlier, weights, 0.0).sum(1)
    return (cumulative < (1 - uniforms) * cumulative[-1]).sum(0)


def _choose_by_logs(logs: Array, uniforms: Array) -> Array:
    return choose(jnp.exp(logs - logs.max(0)), uniforms)


@one_at_a_time
def draw_node_states(
    key: Array, parent: Array, transitions: Array, root: Array, log_inside: Array
) -> Array:
    """Return states with axes (nodes, characters).

    The arguments are those of `pruning`, and the result of `pruning.log_inside`. Zeros for
    `log_inside` give a draw from the prior.
    """
    num_states, num_characters = root.shape
    uniforms = jax.random.uniform(key, (len(parent), num_characters))
    log_transitions = jnp.log(transitions)

    def descend(node: Array, states: Array) -> Array:
        is_start = jnp.arange(num_states)[:, None, None] == read(states, read(parent, node))
        rows = jnp.where(is_start, read(log_transitions, node)[..., None], 0.0).sum(0)
        drawn = _choose_by_logs(rows + read(log_inside, node), read(uniforms, node))
        return write(states, node, drawn)

    at_root = _choose_by_logs(jnp.log(root) + log_inside[-1], uniforms[-1])
    return walk_down(parent, descend, jnp.broadcast_to(at_root, uniforms.shape))
