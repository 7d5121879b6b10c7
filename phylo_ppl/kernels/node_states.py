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
    key: Array, parent: Array, transitions: Array, root: Array, log_inside: Array | None
) -> Array:
    """Return states with axes (nodes, characters).

    The arguments are those of `pruning`, and the result of `pruning.log_inside`. Without that, the
    draw is from the prior.
    """
    num_states, num_characters = root.shape
    uniforms = jax.random.uniform(key, (len(parent), num_characters))
    # With data, the only states within reach may be far less likely than the others.
    encode = (lambda same: same) if log_inside is None else jnp.log
    encoded = encode(transitions)

    def draw(weights: Array, node: Array | int) -> Array:
        if log_inside is None:
            return choose(weights, read(uniforms, node))
        return _choose_by_logs(weights + read(log_inside, node), read(uniforms, node))

    def descend(node: Array, states: Array) -> Array:
        is_start = jnp.arange(num_states)[:, None, None] == read(states, read(parent, node))
        rows = jnp.where(is_start, read(encoded, node)[..., None], 0.0).sum(0)
        return write(states, node, draw(rows, node))

    at_root = draw(encode(root), len(parent) - 1)
    return walk_down(parent, descend, jnp.broadcast_to(at_root, uniforms.shape))
