"""Values that branches pass on to their descendants. Children come before their parents."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from phylo_ppl.kernels.loops import one_at_a_time, read, write
from phylo_ppl.kernels.walks import walk_down, walk_up


@one_at_a_time
def nearest_marked(parent: Array, marked: Array) -> Array:
    """Return, for each node, the nearest marked node at or above it; the root if there is none."""

    def inherit(node: Array, sources: Array) -> Array:
        above = read(sources, read(parent, node))
        return write(sources, node, jnp.where(read(marked, node), node, above))

    return walk_down(parent, inherit, jnp.full(len(parent), len(parent) - 1))


@jax.custom_vjp
@one_at_a_time
def path_sums(parent: Array, values: Array) -> Array:
    """Return the sum of the values from the root down to each node, both included."""

    def add(node: Array, sums: Array) -> Array:
        return write(sums, node, read(sums, node) + read(sums, read(parent, node)))

    return walk_down(parent, add, values)


@one_at_a_time
def subtree_sums(parent: Array, values: Array) -> Array:
    """Return the sum of the values of each node and its descendants."""

    def add(node: Array, sums: Array) -> Array:
        above = read(parent, node)
        return write(sums, above, read(sums, above) + read(sums, node))

    return walk_up(parent, add, values)


path_sums.defvjp(
    lambda parent, values: (path_sums(parent, values), parent),
    lambda parent, cotangents: (None, subtree_sums(parent, cotangents)),
)


@one_at_a_time
def subtree_maxima(parent: Array, values: Array) -> Array:
    """Return the largest value among each node and its descendants. It has no gradient."""

    def lift(node: Array, maxima: Array) -> Array:
        above = read(parent, node)
        return write(maxima, above, jnp.maximum(read(maxima, above), read(maxima, node)))

    return walk_up(parent, lift, values)


@one_at_a_time
def _weighted_subtree_sums(parent: Array, weights: Array, values: Array) -> Array:
    def add(node: Array, sums: Array) -> Array:
        above = read(parent, node)
        return write(sums, above, read(sums, above) + read(weights, node) * read(sums, node))

    return walk_up(parent, add, values)


def passed_down(rule: Callable[..., Array]) -> Callable[[Array, Array, tuple], Array]:
    """Turn an elementwise ``rule(parent's value, *own entries)`` into a walk down the tree.

    The result takes `parent`, the root's value, and a tuple of float arrays over the nodes. Its
    gradient is one linear pass, which is many times faster than differentiating the loop.
    """

    @jax.custom_vjp
    @one_at_a_time
    def walk(parent: Array, first: Array, arrays: tuple) -> Array:

        def visit(node: Array, values: Array) -> Array:
            own = (read(array, node) for array in arrays)
            return write(values, node, rule(read(values, read(parent, node)), *own))

        return walk_down(parent, visit, jnp.full(len(parent), first))

    def forward(parent: Array, first: Array, arrays: tuple) -> tuple:
        values = walk(parent, first, arrays)
        return values, (parent, values, arrays)

    def backward(saved: tuple, cotangents: Array) -> tuple:
        parent, values, arrays = saved
        pull = jax.vjp(
            lambda above, arrays: rule(above, *(array[:-1] for array in arrays)),
            values[parent[:-1]],
            arrays,
        )[1]
        slopes = pull(jnp.ones(len(parent) - 1))[0]
        totals = _weighted_subtree_sums(parent, slopes, cotangents)
        return None, totals[-1], pull(totals[:-1])[1]

    walk.defvjp(forward, backward)
    return walk


@jax.jit(static_argnames="multiply")
def shifted_rates(parent: Array, shifts: Array, multiply: bool) -> Array:
    """Return each branch's rate, where the root has rate 1 and a shift of 0 means none."""
    shifts = jnp.where(jnp.arange(len(parent)) < len(parent) - 1, shifts, 1.0)
    if multiply:
        return jnp.exp(path_sums(parent, jnp.log(jnp.where(shifts == 0, 1.0, shifts))))
    sources = nearest_marked(parent, shifts != 0)
    return shifts.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
