"""NumPyro's NUTS kernel, driven from one compiled loop, with a thread for each chain."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_median
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo, constrain_fn, potential_energy

from phylo_ppl.data import DataError
from phylo_ppl.inference.compilation import Program
from phylo_ppl.inference.failures import explain_failure
from phylo_ppl.inference.problem import Problem, Trace, is_data, is_latent
from phylo_ppl.kernels.loops import write

_MOST_DRAWS_A_CALL = 250
_SECONDS_A_CALL = 0.1
_ATTEMPTS = 100


class Settings(NamedTuple):
    """The options of NumPyro's NUTS that `fit` passes on."""

    num_warmup: int
    target_accept_prob: float
    max_tree_depth: int
    dense_mass: bool


@dataclass(frozen=True)
class Density:
    """A model's posterior over one unconstrained vector. Equal if the programs are."""

    problem: Problem = field(compare=False)
    shapes: dict[str, tuple[int, ...]] = field(compare=False)
    program: Program | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Density":
        """Trace a model."""
        density = cls(problem, problem.inspect(_unconstrained_shapes))

        def everything(position: Array, arrays: list[Array]) -> tuple:
            return density.potential(position, arrays), density.values(position, arrays)

        program = Program(everything, np.zeros(density.size), problem.arrays)
        return cls(problem, density.shapes, program)

    @property
    def size(self) -> int:
        """The number of free parameters."""
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def _split(self, position: Array) -> dict[str, Array]:
        return ravel_pytree({n: np.zeros(shape) for n, shape in self.shapes.items()})[1](position)

    def potential(self, position: Array, arrays: list[Array]) -> Array:
        """Return minus the log density."""
        return jnp.asarray(
            potential_energy(self.problem.bind(arrays), (), {}, self._split(position))
        )

    def values(self, position: Array, arrays: list[Array]) -> tuple[dict[str, Array], Array]:
        """Return the parameters and deterministic sites, and the log density without the data."""
        model, free = self.problem.bind(arrays), self._split(position)
        without_data = handlers.block(model, hide_fn=is_data)
        return (
            constrain_fn(model, (), {}, free, return_deterministic=True),
            -jnp.asarray(potential_energy(without_data, (), {}, free)),
        )

    def guess(self, key: Array, arrays: list[Array]) -> Array:
        """Return a start that is dispersed as the prior is, but keeps out of its far tails."""
        seeded = handlers.seed(self.problem.bind(arrays), key)
        model = handlers.substitute(seeded, substitute_fn=init_to_median(num_samples=3))
        trace = handlers.trace(model).get_trace()
        free = {n: biject_to(trace[n]["fn"].support).inv(trace[n]["value"]) for n in self.shapes}
        return ravel_pytree(free)[0].astype(float)


def _unconstrained_shapes(trace: Trace) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, site in trace.items():
        if is_latent(site):
            if site["fn"].support.is_discrete:
                raise DataError(
                    f"The site {name!r} is discrete, and fit samples continuous parameters. Sum it "
                    "out, or run numpyro.infer.MCMC with DiscreteHMCGibbs and pass the draws to "
                    "ancestral_states with the tree and the data."
                )
            shapes[name] = biject_to(site["fn"].support).inverse_shape(np.shape(site["value"]))
    return shapes


def _kernel(
    density: Density, settings: Settings, arrays: list[Array], start: ParamInfo, key: Array
) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
    initialize, step = hmc(partial(density.potential, arrays=arrays), algo="NUTS")
    return initialize(start, trajectory_length=None, rng_key=key, **settings._asdict()), step


@jax.jit(static_argnums=(0, 1))
def _try_start(
    density: Density, settings: Settings, arrays: list[Array], seed: int, chain: int, attempt: int
) -> HMCState:
    chain_key = jax.random.fold_in(jax.random.key(seed), chain)
    prior_key, box_key, key = jax.random.split(jax.random.fold_in(chain_key, attempt), 3)
    # Draws from a very vague prior may all be useless; NumPyro's default start comes second.
    in_box = jax.random.uniform(box_key, (density.size,), minval=-2, maxval=2)
    position = jnp.where(attempt < _ATTEMPTS // 2, density.guess(prior_key, arrays), in_box)
    start = ParamInfo(position, *jax.value_and_grad(density.potential)(position, arrays))
    return _kernel(density, settings, arrays, start, key)[0]


@jax.jit(static_argnums=(0, 1))
def _advance(
    density: Density, settings: Settings, arrays: list[Array], state: HMCState, count: int
) -> tuple[HMCState, Any]:
    start = ParamInfo(state.z, state.potential_energy, state.z_grad)
    step = _kernel(density, settings, arrays, start, state.rng_key)[1]

    def record(state: HMCState) -> tuple[dict[str, Array], dict[str, Array]]:
        values, log_prior = density.values(state.z, arrays)
        return values, {
            "lp": -state.potential_energy,
            "total_log_likelihood": -state.potential_energy - log_prior,
            "energy": state.energy,
            "diverging": state.diverging,
            "acceptance_rate": state.accept_prob,
            "step_size": state.adapt_state.step_size,
            "n_steps": state.num_steps,
        }

    def draw(index: Array, carry: tuple[HMCState, Any]) -> tuple[HMCState, Any]:
        state = step(carry[0])
        return state, jax.tree.map(lambda all, new: write(all, index, new), carry[1], record(state))

    empty = jax.tree.map(
        lambda one: jnp.zeros((_MOST_DRAWS_A_CALL, *one.shape), one.dtype),
        jax.eval_shape(record, state),
    )
    return lax.fori_loop(0, count, draw, (state, empty))


def start_chains(density: Density, settings: Settings, seed: int, count: int) -> list[HMCState]:
    """Compile the sampler, and return a first state of finite density for each chain."""
    arrays = density.problem.arrays

    def start(chain: int) -> HMCState:
        for attempt in range(_ATTEMPTS):
            state = _try_start(density, settings, arrays, seed, chain, attempt)
            if np.isfinite(state.potential_energy) and np.isfinite(state.z_grad).all():
                return state
        raise explain_failure(density.problem, jax.jit(density.values)(state.z, arrays)[0])

    states = [start(chain) for chain in range(count)]
    # Otherwise each chain's thread would compile the loop for itself.
    _advance(density, settings, arrays, states[0], 0)
    return states


def run_chain(
    density: Density,
    settings: Settings,
    state: HMCState,
    num_samples: int,
    report: Callable[[int], object],
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return a chain's draws and sample stats. `report` hears of each batch of iterations."""
    kept = []
    count = 10
    for remaining, keep in ((settings.num_warmup, False), (num_samples, True)):
        while remaining:
            count = min(count, remaining)
            began = time.perf_counter()
            state, records = _advance(density, settings, density.problem.arrays, state, count)
            records = jax.device_get(records)
            if keep:
                kept.append(jax.tree.map(lambda array, n=count: array[:n].copy(), records))
            remaining -= count
            report(count)
            # The draws do not depend on how they are batched, so the clock may decide that.
            pace = _SECONDS_A_CALL / (time.perf_counter() - began)
            count = int(np.clip(count * pace, 1, _MOST_DRAWS_A_CALL))
    values, stats = jax.tree.map(lambda *parts: np.concatenate(parts), *kept)
    stats["tree_depth"] = np.frexp(stats["n_steps"])[1]
    stats["reached_max_treedepth"] = stats["n_steps"] >= 2**settings.max_tree_depth - 1
    return values, stats
