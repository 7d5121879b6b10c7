"""Chains of the sampler, each driven from one compiled loop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from phylo_ppl.distributions import SSE
from phylo_ppl.inference import kernel, laplace, packing
from phylo_ppl.inference.compilation import Program
from phylo_ppl.inference.failures import explain_failure
from phylo_ppl.inference.kernel import Settings, State
from phylo_ppl.inference.moves import Move, plan
from phylo_ppl.inference.problem import Problem, Trace, chain_of
from phylo_ppl.inference.target import Point, Target
from phylo_ppl.kernels.loops import write

_MOST_DRAWS_A_CALL = 250
_BYTES_A_CALL = 2**23
_SECONDS_A_CALL = 0.1
_ATTEMPTS = 100
_MOST_FOR_LAPLACE = 100


@dataclass(frozen=True)
class Density:
    """A problem's posterior, as a static argument of `jax.jit`. Equal if the programs are."""

    problem: Problem = field(compare=False)
    shapes: dict[str, tuple[int, ...]] = field(compare=False)
    moves: tuple[Move, ...]
    program: Program | None = None
    is_costly: bool = field(default=False, compare=False)
    """Whether each step solves differential equations, so that a good start pays."""

    @classmethod
    def of(cls, problem: Problem) -> "Density":
        """Trace a model."""

        def read(trace: Trace) -> tuple[Density, dict[str, Any]]:
            is_costly = any(isinstance(chain_of(site), SSE) for site in trace.values())
            density = cls(problem, *plan(trace), is_costly=is_costly)
            values = {move.site: jnp.asarray(trace[move.site]["value"]) for move in density.moves}
            return density, {n: np.zeros(v.shape, v.dtype) for n, v in values.items()}

        def everything(point: Point, arrays: list[Array]) -> tuple:
            target = density.target(arrays)
            prior = target.without_data().potential(point)
            return target.potential(point), prior, target.values(point)

        density, others = problem.inspect(read)
        example = Point(np.zeros(density.size), others)  # type: ignore[arg-type]
        return replace(density, program=Program(everything, example, problem.arrays))

    @property
    def size(self) -> int:
        """The number of free parameters that NUTS samples."""
        return self.target().size

    def target(self, arrays: list[Array] | None = None) -> Target:
        """Return the posterior on traced `arrays`, or on the problem's own."""
        return Target(self.problem.bind(arrays), self.shapes, [move.site for move in self.moves])


@jax.jit(static_argnums=0)
def _guess(density: Density, arrays: list[Array], given: Mapping[str, Array], seed: Array) -> Point:
    return density.target(arrays).guess(jax.random.wrap_key_data(seed), given)


@jax.jit(static_argnums=(0, 1))
def _initialize(
    density: Density, settings: Settings, arrays: list[Array], point: Point, seed: Array
) -> State:
    key = jax.random.wrap_key_data(seed)
    return kernel.initialize(key, density.target(arrays), density.moves, settings, point)


def _first_points(
    density: Density, given: Mapping[str, Array], seed: int, chain: int
) -> Iterator[Point]:
    """Yield places for a chain to start, the best first."""

    def guess(*stream: int) -> Point:
        return jax.device_get(_guess(density, density.problem.arrays, given, _key(seed, *stream)))

    for attempt in range(_ATTEMPTS):
        point = guess(0, chain, attempt)
        if attempt >= _ATTEMPTS // 2 and not given:
            # Draws from a very vague prior may all be useless; NumPyro's default comes second.
            in_box = np.random.default_rng([seed, chain, attempt]).uniform(-2, 2, density.size)
            point = point._replace(position=jax.device_put(in_box))
        elif density.moves and chain % 2 and not attempt:
            # Such models often have several modes. Chains start in pairs, on opposite sides of
            # the prior's centre, so that chance cannot put them all on one side.
            centre = np.median([guess(1, draw).position for draw in range(31)], axis=0)
            point = point._replace(
                position=jax.device_put(2 * centre - guess(0, chain - 1, 0).position)
            )
        yield point


def _key(seed: int, *stream: int) -> Array:
    """Return the data of a JAX key. Deriving one in compiled code would add to compile time."""
    return jax.device_put(np.random.SeedSequence(seed, spawn_key=stream).generate_state(2))


@jax.jit(static_argnums=(0, 1))
def _advance(
    density: Density,
    settings: Settings,
    arrays: list[Array],
    state: State,
    count: int,
    power: Array | None,
) -> tuple[State, Any]:
    posterior = density.target(arrays)
    target = posterior.tempered(power)

    @jax.jit
    def iterate(state: State) -> tuple[State, Any]:
        state, stats = kernel.step(target, density.moves, settings, state)
        lp = stats["lp"] if power is None else -posterior.potential(state.point)
        stats["total_log_likelihood"] = lp + posterior.without_data().potential(state.point)
        return state, (posterior.values(state.point), stats)

    def draw(index: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, record = iterate(carry[0])
        return state, jax.tree.map(lambda all, new: write(all, index, new), carry[1], record)

    if power is not None:
        state = kernel.refresh(target, state)
    record = jax.eval_shape(iterate, state)[1]
    room = _room(density)
    empty = jax.tree.map(lambda one: jnp.zeros((room, *one.shape), one.dtype), record)
    return lax.fori_loop(0, count, draw, (state, empty))


def _room(density: Density) -> int:
    """Return the most draws that one call of `_advance` may make."""
    assert density.program is not None
    size = sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(density.program.outputs))
    return int(np.clip(_BYTES_A_CALL // size, 1, _MOST_DRAWS_A_CALL))


def start_chains(
    density: Density,
    settings: Settings,
    seed: int,
    given: Sequence[Mapping[str, Array]],
    power: float | None = None,
) -> list[State]:
    """Compile the sampler, and return a first state of finite density for each chain.

    `given` has, for each chain, the first values of any sites. Pass any `power` to compile for
    chains that `continue_chain` will temper.
    """
    arrays = density.problem.arrays

    def start(chain: int) -> State:
        for point in _first_points(density, given[chain], seed, chain):
            state = _initialize(density, settings, arrays, point, _key(seed, 2, chain))
            if np.isfinite(state.nuts.potential_energy) and np.isfinite(state.nuts.z_grad).all():
                return state
        values = jax.jit(lambda point: density.target(arrays).values(point))(state.point)
        raise explain_failure(density.problem, values)

    def improved(chain: int, state: State) -> State:
        def state_at(position: np.ndarray) -> State:
            point = state.point._replace(position=jax.device_put(position))
            return _initialize(density, settings, arrays, point, _key(seed, 2, chain))

        if given[chain]:
            return state
        return laplace.near_mode(state_at, state, settings.num_warmup, [seed, 3, chain])

    states = [start(chain) for chain in range(len(given))]
    if density.is_costly and power is None and 0 < density.size <= _MOST_FOR_LAPLACE:
        states = [improved(chain, state) for chain, state in enumerate(states)]
    # Otherwise each chain's thread would compile the loop for itself.
    _advance(density, settings, arrays, states[0], 0, power)
    return states


def run_chain(
    density: Density,
    settings: Settings,
    state: State,
    num_samples: int,
    report: Callable[[int], object],
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a chain's draws and sample stats. `report` hears of each batch of iterations.

    Draws of rate shifts are `packing.Packed`.
    """
    for batch in _batches(density, settings, state, settings.num_warmup, report, None):
        state = batch[0]
    return continue_chain(density, settings, state, num_samples, report)[1:]


def continue_chain(
    density: Density,
    settings: Settings,
    state: State,
    count: int,
    report: Callable[[int], object],
    power: float | None = None,
) -> tuple[State, dict[str, Any], dict[str, np.ndarray]]:
    """Return the state after some iterations, and what `run_chain` would of them.

    With a `power`, the likelihood is raised to it; all powers share one compilation.
    """
    kept = []
    sparse = [move.site for move in density.moves if move.is_sparse]
    for batch in _batches(density, settings, state, count, report, power):
        state, (values, stats) = batch[0], jax.tree.map(np.copy, batch[1])
        kept.append((values | {name: packing.Packed.of(values[name]) for name in sparse}, stats))
    values, stats = jax.tree.map(lambda *parts: packing.concatenate(parts), *kept)
    stats["tree_depth"] = np.frexp(stats["n_steps"])[1]
    stats["reached_max_treedepth"] = stats["n_steps"] >= 2**settings.max_tree_depth - 1
    return state, values, stats


def reseeded(state: State, seed: int) -> State:
    """Return a state from which a chain goes on with other random numbers."""
    key = jax.random.wrap_key_data(_key(seed))
    return state._replace(nuts=state.nuts._replace(rng_key=key))


def _batches(
    density: Density,
    settings: Settings,
    state: State,
    remaining: int,
    report: Callable[[int], object],
    power: float | None,
) -> Iterator[tuple[State, Any]]:
    """Yield the state after each batch of iterations, with their records."""
    room = _room(density)
    count = min(10, room)
    while remaining:
        count = min(count, remaining)
        began = time.perf_counter()
        state, records = _advance(density, settings, density.problem.arrays, state, count, power)
        records = jax.tree.map(lambda array, n=count: array[:n], jax.device_get(records))
        # The draws do not depend on how they are batched, so the clock may decide that.
        pace = _SECONDS_A_CALL / (time.perf_counter() - began)
        remaining -= count
        report(count)
        yield state, records
        count = int(np.clip(count * pace, 1, room))
