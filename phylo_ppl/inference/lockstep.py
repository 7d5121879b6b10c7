"""Many chains advanced as one batch, which is how they fill a GPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from phylo_ppl.devices import as_on_gpu
from phylo_ppl.inference import chains
from phylo_ppl.inference.chains import Density, Stretch
from phylo_ppl.inference.compilation import runs_models
from phylo_ppl.inference.kernel import Settings, State

# Loops then run on the GPU without asking the host at each step, which halves their time.
# Do not add `xla_gpu_deterministic_ops`: in JAX 0.11.2 it gave several models wrong densities.
COMPILER_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
# Of the batch's largest array. A gradient holds several such at a time.
_ENTRIES_A_BATCH = 2**27
_MOST_DRAWS_A_CALL = 10


def num_batches(density: Density, settings: Settings, num_chains: int) -> int:
    """Return into how many batches some chains must be cut, to fit in memory."""
    mass_matrix = density.size ** (1 + settings.dense_mass)
    room = _ENTRIES_A_BATCH // max(_largest_array(density), mass_matrix)
    return math.ceil(num_chains / max(room, 1))


@lru_cache(maxsize=8)
@runs_models
def _largest_array(density: Density) -> int:
    def sizes(jaxpr: Any) -> Iterator[int]:
        yield from (getattr(out.aval, "size", 0) for step in jaxpr.eqns for out in step.outvars)
        for called in core.subjaxprs(jaxpr):
            yield from sizes(called)

    arrays = density.problem.arrays
    with as_on_gpu(True):
        traced = jax.make_jaxpr(lambda point, own: density.target(own).potential(point))
        return max(sizes(traced(chains.shape_of_point(density), arrays).jaxpr))


@jax.jit(static_argnums=(0, 1, 2), compiler_options=COMPILER_OPTIONS)
def _advance(
    density: Density,
    settings: Settings,
    axes: tuple[int | None, ...],
    arrays: list[Array],
    states: State,
    *shared: Any,
) -> tuple[State, Any]:
    def one(arrays: list[Array], state: State) -> tuple[State, Any]:
        return chains.advance(density, settings, arrays, state, *shared)

    return jax.vmap(one, (list(axes), 0), (0, 1))(arrays, states)


def extend(
    densities: Sequence[Density],
    settings: Settings,
    made: Sequence[Stretch],
    until: int,
    num_discarded: int,
    power: float | None,
    seconds: float,
) -> list[Stretch]:
    """Do `chains.extend` for chains that have equal densities, and have come equally far."""
    density = replace(densities[0], room=min(densities[0].room, _MOST_DRAWS_A_CALL))
    inputs = list(zip(*(one.problem.arrays for one in densities), strict=True))
    # What the chains have in common, such as one tree, is worked on once.
    axes = tuple(0 if any(not np.array_equal(a, own[0]) for a in own) else None for own in inputs)
    arrays = [
        np.asarray(own if axis == 0 else own[0]) for own, axis in zip(inputs, axes, strict=True)
    ]
    step = partial(_advance, density, settings, axes, jax.device_put(arrays))
    states = jax.tree.map(lambda *own: np.stack(own), *(one.state for one in made))
    states, end, records = chains.in_calls(
        step, Stretch(states, made[0].end), until, num_discarded, power, seconds, density.room
    )

    def stretch(number: int) -> Stretch:
        own = jax.tree.map(lambda array: array[:, number], records)
        state = jax.tree.map(lambda array: array[number, ...], states)
        return Stretch(state, end, chains.as_draws(density, settings, own))

    return list(map(stretch, range(len(made))))
