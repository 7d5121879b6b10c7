"""Transition probabilities ``exp(Q t)`` of a Markov chain, for all branches at once.

Uniformization writes the matrix as a Poisson mixture of the powers of one stochastic matrix.
All terms are positive, so tiny probabilities keep their relative accuracy, and all branches
share the powers, so the series is one matrix product. A branch too long for the series is halved
until it fits and its matrix is squared back, which only that branch pays for.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from phylo_ppl.kernels.loops import (
    binary_exponent,
    compact,
    matmul,
    one_at_a_time,
    power_of_two,
    read,
    stage,
    write,
)
from phylo_ppl.kernels.memoryless import memoryless_matrices


def off_diagonal(rates: Array) -> Array:
    """Return ``rates`` with zeros on the diagonal."""
    return jnp.where(np.eye(rates.shape[-1], dtype=bool), 0.0, rates)


def generator(rates: Array) -> Array:
    """Return Q: ``rates`` with the diagonal that makes each row sum to zero."""
    rates = off_diagonal(rates)
    return rates - np.eye(rates.shape[-1]) * rates.sum(-1, keepdims=True)


def uniformize(generator: Array) -> tuple[Array, Array]:
    """Return the rate of a Poisson clock, and the stochastic matrix applied at its ticks."""
    # Any positive rate serves a matrix of zeros; this one keeps its gradient in range.
    slowest = jnp.finfo(generator.dtype).tiny ** (1 / 4)
    clock = lax.stop_gradient(jnp.maximum(-generator.min(), slowest))
    return clock, (generator + np.eye(len(generator)) * clock) / clock


@jax.jit
def transition_matrices(rates: Array, times: Array) -> Array:
    """Return ``exp(Q t)`` for each time, with axes (times, from, to).

    Parameters
    ----------
    rates : (states, states)
        The off-diagonal entries of Q; the diagonal is not read.
    times : (times,)
    """
    if len(rates) == 2:
        return memoryless_matrices(jnp.stack([rates[1, 0], rates[0, 1]]), times)
    return exponentials(generator(rates), times)


class _Series(NamedTuple):
    clock: Array
    jumps: Array
    powers: Array
    """``(reach x jumps) ** n / n!``, with axes (terms, from, to)."""
    weights: Array
    """``exp(-ticks) (ticks / reach) ** n`` for the halved branches, with axes (terms, branches)."""
    halvings: Array
    long_branches: Array
    num_long: Array


@functools.cache
def _series_size(num_states: int) -> tuple[float, int]:
    """Return the most ticks that the series may expect, and the terms that this takes."""
    # Squaring costs more against one term as the matrix grows, so large ones get long series.
    reach = 1.0 if num_states <= 4 else 2.0 if num_states <= 6 else 4.0 if num_states <= 16 else 8.0

    def terms_until(error: float) -> int:
        return next(n for n in itertools.count(1) if reach**n / math.factorial(n) < error)

    # The second bound keeps 11 digits of an entry that takes `states - 1` jumps to reach.
    return reach, max(terms_until(2e-16 * math.exp(reach)), terms_until(1e-11) + num_states - 1)


@stage
def _expand(generator: Array, times: Array) -> _Series:
    clock, jumps = uniformize(generator)
    reach, num_terms = _series_size(len(jumps))
    halvings = jnp.maximum(binary_exponent(lax.stop_gradient(clock * times / reach)) + 1, 0)
    # Weights and powers are scaled by `reach`, so that neither leaves the range of a float.
    ticks = clock * times * power_of_two(-halvings)
    share = ticks / reach

    def next_term(term: tuple[Array, Array], order: Any) -> tuple[Any, tuple[Array, Array]]:
        power, weight = term
        return (matmul(power, jumps) * (reach / order), weight * share), term

    first = jnp.eye(len(jumps)), jnp.exp(-ticks)
    powers, weights = lax.scan(next_term, first, np.arange(1.0, num_terms + 1))[1]
    return _Series(clock, jumps, powers, weights, halvings, *compact(halvings > 0))


def _squared(step: Array, matrix: Array) -> Array:
    # Each squaring doubles the rounding error of the row sums, so now and then it is taken out.
    product = matmul(matrix, matrix)
    return lax.cond(step & 7 == 7, lambda m: m / m.sum(1, keepdims=True), lambda m: m, product)


@one_at_a_time
def _forward(generator: Array, times: Array) -> tuple[Array, _Series]:
    series = _expand(generator, times)

    def square(position: Array, matrices: Array) -> Array:
        branch = read(series.long_branches, position)
        matrix = lax.fori_loop(0, read(series.halvings, branch), _squared, read(matrices, branch))
        return write(matrices, branch, matrix)

    short = series.weights.T @ series.powers.reshape(len(series.powers), -1)
    return lax.fori_loop(0, series.num_long, square, short.reshape(-1, *generator.shape)), series


@one_at_a_time
@stage
def _generator_cotangent(series: _Series, cotangents: Array) -> Array:
    powers = series.powers.reshape(len(series.powers), -1)
    reach = _series_size(len(series.jumps))[0]

    # The derivatives of the squarings commute, so they can be applied in the order of the
    # squarings themselves, and no intermediate matrix has to be stored.
    def double(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, transposed = state
        return _squared(step, matrix), matmul(matrix, transposed) + matmul(transposed, matrix)

    def unsquare(position: Array, cotangents: Array) -> Array:
        branch = read(series.long_branches, position)
        weights = read(series.weights, branch, axis=1)
        state = (weights @ powers).reshape(series.jumps.shape), read(cotangents, branch).T
        _, transposed = lax.fori_loop(0, read(series.halvings, branch), double, state)
        return write(cotangents, branch, transposed.T)

    def previous_term(state: tuple[Array, Array], term: Any) -> tuple[tuple[Array, Array], None]:
        (later, total), (own, previous_power, order) = state, term
        current = (own + later) * (reach / order)
        return (matmul(current, series.jumps.T), total + matmul(previous_power.T, current)), None

    cotangents = lax.fori_loop(0, series.num_long, unsquare, cotangents)
    of_powers = series.weights @ cotangents.reshape(len(cotangents), -1)
    terms = (
        of_powers.reshape(series.powers.shape)[1:],
        series.powers[:-1],
        np.arange(1.0, len(powers)),
    )
    zeros = jnp.zeros_like(series.jumps)
    return lax.scan(previous_term, (zeros, zeros), terms, reverse=True)[0][1] / series.clock


@jax.custom_vjp
def exponentials(generator: Array, times: Array) -> Array:
    """Return ``exp(Q t)`` for each time, differentiable by every entry of Q on its own."""
    return _forward(generator, times)[0]


def _exponentials_and_residuals(generator: Array, times: Array) -> tuple[Array, tuple]:
    matrices, series = _forward(generator, times)
    return matrices, (generator, matrices, series)


def _exponentials_cotangents(residuals: tuple, cotangents: Array) -> tuple[Array, Array]:
    generator, matrices, series = residuals
    slopes = (matrices.reshape(-1, len(generator)) @ generator).reshape(matrices.shape)
    return _generator_cotangent(series, cotangents), (slopes * cotangents).sum((1, 2))


exponentials.defvjp(_exponentials_and_residuals, _exponentials_cotangents)
