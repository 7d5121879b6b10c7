"""The differential equations of state-dependent diversification, solved once over all ages.

With S = 1 - E the chance that a lineage leaves a sampled species, and age as time,

    S' = (speciation - extinction - speciation S) S + Q S
    D' = A D,    A = Q + diag(speciation - extinction - 2 speciation S).

D is linear, so one matrix solution G serves all branches (Louca & Pennell 2020, Syst. Biol.
69:545). Over long spans G loses rank, so here it restarts from the identity at every step of the
solver, and each step records it, and its inverse, as polynomials.

Diffrax takes half a second to import, so this module is imported on first use.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from phylo_ppl.data.arrays import Array
from phylo_ppl.kernels.loops import one_at_a_time, read, write

_TOLERANCE = 1e-8
_NUM_TERMS = 8
# Steps start this short and grow tenfold at most, so that errors stay small against the age too.
_FIRST_STEP = 1e-4

# Each step is made in several lengths at once, to the Chebyshev points of its span.
_POINTS = np.sin(np.pi / 2 * np.arange(1, _NUM_TERMS + 1) / _NUM_TERMS) ** 2
_TO_COEFFICIENTS = np.linalg.inv(np.vander(2 * _POINTS - 1, increasing=True) * _POINTS[:, None])
# The highest Chebyshev term is over ten times the error of the polynomial.
_ERROR_OF_LAST_TERM = 2.0 ** (2 - _NUM_TERMS) / 10

_TABLEAU: Any = diffrax.Dopri8.tableau
_STAGES = np.array(
    [np.pad(row, (0, _TABLEAU.num_stages - len(row))) for row in ((), *_TABLEAU.a_lower)]
)


class Rates(NamedTuple):
    """The parameters of each partition."""

    speciation: Array
    extinction: Array
    generator: Array
    visible_generator: Array
    """The Q in A. It equals `generator`, but has a derivative of its own."""
    sampling_fraction: Array


class Step(NamedTuple):
    """What one step records. At a fraction x of it, a polynomial is x sum(c[n] (2x - 1)^n)."""

    forward: Array
    """The coefficients of G - I, with axes (terms, states, states)."""
    backward: Array
    """Those of the inverse of G, less I."""
    births: Array
    """Those of the integral of speciation x S, with axes (terms, states)."""
    whole: Array
    """G at the end of the step, divided by its growth."""
    log_scale: Array
    total_births: Array
    """The sums of the log growths and of the integrals so far, this step's included."""
    direction: Array
    """A vector that G carries along, whose growth keeps products of steps within range."""
    survival: Array
    """S at the end of the step."""


def _total(terms: Iterable[Array]) -> Array:
    """Add term by term. A long `sum` is a library call, with which no loop is native."""
    return reduce(jnp.add, terms)


def _mix(weights: Any, stages: Array) -> Array:
    return _total(weights[index] * stages[index] for index in range(len(stages)))


def _times(matrix: Array, columns: Array) -> Array:
    return _mix(matrix.T[:, :, None, None], columns)


def _parts(state: Array) -> list[Array]:
    """The state has axes (states, columns, points): S, its integral, G, and G^-1 transposed."""
    return jnp.split(state, [1, 2, 2 + len(state)], axis=1)


def _births_and_diagonal(survival: Array, rates: Rates) -> tuple[Array, Array]:
    births = rates.speciation[:, None, None] * survival
    return births, (rates.speciation - rates.extinction)[:, None, None] - 2 * births


def _slopes(state: Array, rates: Rates) -> Array:
    survival, _, forward, backward = _parts(state)
    births, own = _births_and_diagonal(survival, rates)
    slopes = [
        (own + births) * survival + _times(rates.generator, survival),
        births,
        own * forward + _times(rates.visible_generator, forward),
        -own * backward - _times(rates.visible_generator.T, backward),
    ]
    return jnp.concatenate(slopes, axis=1)


def _slope_cotangents(state: Array, rates: Rates, cotangent: Array) -> tuple[Array, Array]:
    """Pull back through `_slopes`, to the state and, point by point, to the first four rates."""
    survival, _, forward, backward = _parts(state)
    of_survival, _, of_forward, of_backward = _parts(cotangent)
    own = _births_and_diagonal(survival, rates)[1]
    of_visible = _total(
        of_forward[:, None, n] * forward[:, n] - backward[:, None, n] * of_backward[:, n]
        for n in range(len(state))
    )
    of_own = (of_forward * forward - of_backward * backward).sum(1, keepdims=True)
    through_own = -2 * rates.speciation[:, None, None] * of_own
    of_state = [
        own * of_survival + _times(rates.generator.T, of_survival) + through_own,
        jnp.zeros_like(survival),
        own * of_forward + _times(rates.visible_generator.T, of_forward),
        -own * of_backward - _times(rates.visible_generator, of_backward),
    ]
    of_net = of_survival * survival + of_own
    of_generator = of_survival * survival[:, 0]
    of_rates = [of_net - (of_net + of_own) * survival, -of_net, of_generator, of_visible]
    return jnp.concatenate(of_state, axis=1), jnp.concatenate(of_rates, axis=1)


def _stages(first: Array, rates: Rates, lengths: Array) -> tuple[tuple[Array, Array], tuple]:
    """Return the change of the state over each length and its error, and the residuals."""

    def stage(slopes: Array, row: Any) -> tuple[Array, Array]:
        index, weights = row
        state = first + _mix(weights, slopes)
        return write(slopes, index, _slopes(state, rates) * lengths), state

    empty = jnp.zeros((len(_STAGES), *first.shape[:2], _NUM_TERMS))
    slopes, states = lax.scan(stage, empty, (np.arange(len(_STAGES)), _STAGES))
    return (_mix(_TABLEAU.b_sol, slopes), _mix(_TABLEAU.b_error, slopes)), (states, rates, lengths)


def _stage_cotangents(saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Go back over the stages. Automatic differentiation takes several times as long."""
    states, rates, lengths = saved

    def stage(carry: tuple[Array, ...], row: Any) -> tuple[tuple[Array, ...], None]:
        (of_states, of_rates, later), (index, weights, share, state) = carry, row
        of_slopes = (share * cotangents[0] + later) * lengths
        of_state, added = _slope_cotangents(state, rates, of_slopes)
        of_states = write(of_states, index, of_state)
        # Mixed for the next stage here, since XLA would otherwise repeat it for each use.
        return (of_states, of_rates + added, _mix(weights, of_states)), None

    zeros = jnp.zeros_like(states)
    # Each stage feeds those after it, and the first state feeds them all.
    weights = np.c_[np.ones(len(_STAGES)), _STAGES[:, :-1]].T
    rows = np.arange(len(_STAGES)), weights, _TABLEAU.b_sol, states
    _, of_rates, of_first = lax.scan(stage, (zeros, zeros[0], zeros[0]), rows, reverse=True)[0]
    speciation, extinction, *generators = _parts(of_rates.sum(-1))
    unused = jnp.zeros_like(rates.sampling_fraction)
    by_rate = Rates._make([speciation[:, 0], extinction[:, 0], *generators, unused])
    return of_first.sum(-1, keepdims=True), by_rate, None


def _change_and_error(first: Array, rates: Rates, lengths: Array) -> tuple[Array, Array]:
    return _stages(first, rates, lengths)[0]


_reversible_change = jax.custom_vjp(_change_and_error)
_reversible_change.defvjp(_stages, _stage_cotangents)


def _advance(
    rates: Rates, start: Array, end: Array, before: Step, integrate: Callable = _change_and_error
) -> tuple[Step, Array]:
    """Make one step of Dormand and Prince's method of order 8; return it and its errors."""
    partition = jnp.floor(start).astype(int)
    rates = jax.tree.map(lambda array: read(array, partition), rates)
    survival = jnp.where(start == partition, rates.sampling_fraction, before.survival)
    size = len(survival)
    first = jnp.c_[survival, np.zeros(size), np.eye(size), np.eye(size)][..., None]
    change, error = integrate(first, rates, (end - start) * _POINTS)
    state = first + change

    coefficients = (_TO_COEFFICIENTS[:, None, None] * change).sum(-1)
    whole = state[:, 2 : 2 + size, -1]
    direction = lax.stop_gradient((whole * before.direction).sum(1))
    growth = direction.sum()
    step = Step(
        forward=coefficients[..., 2 : 2 + size],
        backward=coefficients[..., 2 + size :].mT,
        births=coefficients[..., 1],
        whole=whole / growth,
        log_scale=before.log_scale + jnp.log(growth),
        total_births=before.total_births + state[:, 1, -1],
        direction=direction / growth,
        survival=state[:, 0, -1],
    )
    errors = jnp.maximum(abs(error[..., -1]), abs(coefficients[-1]) * _ERROR_OF_LAST_TERM)
    return step, jnp.maximum(errors[:, 0] / abs(step.survival), errors[:, 1:].max(1))


class _Restarting(diffrax.AbstractAdaptiveSolver):
    """`_advance` as a solver, so that Diffrax chooses the steps and keeps their records."""

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        return 7  # That of the error estimate, which sets how the step size reacts.

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Rates) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Array, args: Rates) -> Any:
        raise NotImplementedError("Needed only to guess the first step, which is given.")

    def step(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Array,
        args: Rates,
        solver_state: Any,
        made_jump: Any,
    ) -> tuple:
        step, errors = _advance(args, t0, t1, _unpack(y0, args))
        y1 = ravel_pytree(step)[0]
        return (
            y1,
            jnp.full_like(y1, errors.max()),
            {"y0": y0, "y1": y1},
            None,
            diffrax.RESULTS.successful,
        )


def _before_first_step(size: int) -> Step:
    polynomial, zeros = jnp.zeros((_NUM_TERMS, size, size)), jnp.zeros(size)
    return Step(
        polynomial,
        polynomial,
        births=polynomial[..., 0],
        whole=polynomial[0],
        log_scale=zeros[0],
        total_births=zeros,
        direction=zeros + 1 / size,
        survival=zeros + 1,
    )


def _unpack(row: Array, rates: Rates) -> Step:
    """Diffrax holds a step as one vector, since it spends some operations on every leaf."""
    return ravel_pytree(_before_first_step(rates.speciation.shape[1]))[1](row)


class Solution(NamedTuple):
    """All the steps, along a leading axis. Past the last one, every entry is infinite."""

    ends: Array
    steps: Step
    solved: Array
    """Whether the steps sufficed."""


@jax.jit(static_argnums=1)
def _solution(rates: Rates, max_steps: int) -> Solution:
    num_partitions, size = rates.speciation.shape
    controller: Any = diffrax.PIDController(rtol=0.0, atol=_TOLERANCE, norm=lambda y: y[0])
    if num_partitions > 1:
        stops = np.arange(1.0, num_partitions)[:, None] + [0, _FIRST_STEP]
        controller = diffrax.ClipStepSizeController(controller, step_ts=stops.ravel())
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda time, y, args: y),  # Read for its shapes only: see `_slopes`.
        _Restarting(),
        t0=0.0,
        t1=float(num_partitions),
        dt0=_FIRST_STEP,
        y0=ravel_pytree(_before_first_step(size))[0],
        args=rates,
        saveat=diffrax.SaveAt(steps=True),
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode(),  # A plain loop; the gradient is `_rate_cotangents`.
        max_steps=max_steps,
        throw=False,
    )
    steps = jax.vmap(lambda row: _unpack(row, rates))(solution.ys)
    return Solution(solution.ts, steps, solution.result == diffrax.RESULTS.successful)


@one_at_a_time
def _rate_cotangents(rates: Rates, solution: Solution, cotangents: Step) -> Rates:
    """Go back over the accepted steps. Diffrax's own way copies every record at every step."""
    count = jnp.where(solution.solved, jnp.isfinite(solution.ends).sum(), 0)
    start = _before_first_step(rates.speciation.shape[1])

    def step_back(number: Array, state: tuple[Rates, Array]) -> tuple[Rates, Array]:
        totals, of_survival = state
        index = count - 1 - number
        previous = jnp.maximum(index - 1, 0)
        begin = jnp.where(index > 0, read(solution.ends, previous), 0.0)
        direction = jnp.where(index > 0, read(solution.steps.direction, previous), start.direction)

        def used(rates: Rates, survival: Array) -> tuple[Array, ...]:
            before = start._replace(survival=survival, direction=direction)
            end = read(solution.ends, index)
            return _differentiable(_advance(rates, begin, end, before, _reversible_change)[0])

        *own, at_end = (read(array, index) for array in _differentiable(cotangents))
        pull_back = jax.vjp(used, rates, read(solution.steps.survival, previous))[1]
        of_rates, of_survival = pull_back((*own, at_end + of_survival))
        return jax.tree.map(jnp.add, totals, of_rates), of_survival

    zeros = jax.tree.map(jnp.zeros_like, (rates, start.survival))
    return lax.fori_loop(0, count, step_back, zeros)[0]


def _differentiable(step: Step) -> tuple[Array, ...]:
    return step.forward, step.backward, step.whole, step.survival


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _solve(rates: Rates, max_steps: int) -> Solution:
    return _solution(rates, max_steps)


def _solution_and_residuals(rates: Rates, max_steps: int) -> tuple[Solution, tuple]:
    solution = _solution(rates, max_steps)
    return solution, (rates, solution)


_solve.defvjp(
    _solution_and_residuals,
    lambda _, saved, cotangents: (_rate_cotangents(saved[0], saved[1], cotangents.steps),),
)


def solve(rates: Rates, spans: Array, max_steps: int) -> Solution:
    """Solve each partition from the present to its span, which for p are the times p to p + 1.

    The matrices and S are differentiable. The births, which only maps need, are not.
    """
    scaled = Rates._make([*((rate.T * spans).T for rate in rates[:-1]), rates.sampling_fraction])
    solution = _solve(scaled, max_steps)
    return solution._replace(ends=lax.stop_gradient(solution.ends))
