"""Many products of small matrices in one native loop, and products over ranges of a sequence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from phylo_ppl.kernels.loops import matmul, one_at_a_time, read, write


class Plan(NamedTuple):
    """Products to append to a list of matrices. Each may use those before it."""

    left: Array
    right: Array
    """For each product, the positions of its factors."""
    skip_from: Array
    skip_to: Array
    """A range of products that nothing needs. They are not made, and cost no time."""


def _nth(plan: Plan, step: Array) -> Array:
    return jnp.where(step < plan.skip_from, step, step + plan.skip_to - plan.skip_from)


def _num_steps(plan: Plan) -> Array:
    return len(plan.left) - (plan.skip_to - plan.skip_from)


def _placed(matrices: Array, start: int, length: int, fill: float) -> Array:
    """Copy matrices into a longer array, several times faster than a fused `pad` does."""
    rows = jnp.full((length, *matrices.shape[1:]), fill)
    rows, matrices = lax.optimization_barrier((rows, matrices))
    return lax.dynamic_update_slice(rows, matrices, (start, 0, 0))


@one_at_a_time
def _forward(matrices: Array, plan: Plan) -> Array:
    def multiply(step: Array, rows: Array) -> Array:
        index = _nth(plan, step)
        product = matmul(read(rows, read(plan.left, index)), read(rows, read(plan.right, index)))
        return write(rows, len(matrices) + index, product)

    # With the backward pass's zeros as the fill, XLA would make them once and then copy them.
    rows = _placed(matrices, 0, len(matrices) + len(plan.left), 1.0)
    return lax.fori_loop(0, _num_steps(plan), multiply, rows)


@one_at_a_time
def _backward(rows: Array, plan: Plan, cotangents: Array) -> Array:
    first, last = len(rows) - len(plan.left), _num_steps(plan) - 1

    def share(step: Array, cotangents: Array) -> Array:
        index = _nth(plan, last - step)
        left, right = read(plan.left, index), read(plan.right, index)
        to_left = matmul(read(cotangents, first + index), read(rows, right).T)
        cotangents = write(cotangents, left, read(cotangents, left) + to_left)
        to_right = matmul(read(rows, left).T, read(cotangents, first + index))
        return write(cotangents, right, read(cotangents, right) + to_right)

    cotangents = _placed(cotangents, len(rows) - len(cotangents), len(rows), 0.0)
    return lax.fori_loop(0, last + 1, share, cotangents)[:first]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def last_products(matrices: Array, plan: Plan, count: int) -> Array:
    """Carry out a plan, and return its last `count` products."""
    return _forward(matrices, plan)[-count:]


def _products_and_residuals(matrices: Array, plan: Plan, count: int) -> tuple[Array, tuple]:
    rows = _forward(matrices, plan)
    return rows[-count:], (rows, plan)


def _matrix_cotangents(count: int, saved: tuple[Array, Plan], cotangents: Array) -> tuple:
    return _backward(*saved, cotangents), None


last_products.defvjp(_products_and_residuals, _matrix_cotangents)


class RangeTable(NamedTuple):
    """A disjoint sparse table: any product M[b-1] ... M[a] is that of two of its entries.

    Positions refer to a list of the identity, M[0], M[1], ..., and then the table's products.
    """

    left: np.ndarray
    right: np.ndarray
    position: np.ndarray
    """With axes (levels, ends): the product from an end to the middle of its block, whose length
    is 2 ** level."""
    num_needed: np.ndarray
    """For each level, how many of the products serve the ends below 2 ** level."""


@functools.cache
def range_table(length: int, first_product: int) -> RangeTable:
    """Plan the products for ranges whose ends are below `length`, those of early ends first."""
    levels = (length - 1).bit_length()
    position = np.zeros((levels + 1, length), np.int32)
    factors: list[tuple[int, int]] = []

    def product(left: Any, right: Any) -> int:
        if not (left and right):
            return left or right
        factors.append((left, right))
        return first_product + len(factors) - 1

    def fill(start: int, level: int) -> None:
        middle = start + 2 ** (level - 1)
        if level == 0 or start >= length:
            return
        fill(start, level - 1)
        if start == 0:
            num_needed.append(len(factors))
        fill(middle, level - 1)
        if middle < length:
            for end in range(middle - 1, start - 1, -1):
                position[level, end] = product(position[level, end + 1], end + 1)
            for end in range(middle + 1, min(start + 2**level, length)):
                position[level, end] = product(end, position[level, end - 1])

    num_needed: list[int] = []
    fill(0, levels)
    left, right = np.array(factors, np.int32).reshape(-1, 2).T
    return RangeTable(left, right, position, np.array([*num_needed, len(factors)], np.int32))


def bit_length(numbers: Array) -> Array:
    """Return `int.bit_length` of each number."""
    return jnp.iinfo(numbers.dtype).bits - lax.clz(numbers)


def range_factors(table: RangeTable, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return the positions of two entries whose product is M[stop - 1] ... M[start]."""
    level, position = bit_length(start ^ stop), jnp.asarray(table.position)
    return position[level, stop], position[level, start]
