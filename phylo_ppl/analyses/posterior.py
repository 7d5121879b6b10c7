"""A model's chain at each posterior draw: what every analysis of a fit starts from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax
from numpyro import handlers

from phylo_ppl.analyses.draws import Draws, read_draws
from phylo_ppl.data import DataError, Tree
from phylo_ppl.data.errors import list_some, unknown_name
from phylo_ppl.data.labelling import StateSpace
from phylo_ppl.inference.compilation import Program
from phylo_ppl.inference.failures import explain_failure
from phylo_ppl.inference.labels import source_of, state_space
from phylo_ppl.inference.parallel import Report, in_threads, progress
from phylo_ppl.inference.problem import (
    ModelFunction,
    Problem,
    Trace,
    chain_of,
    is_latent,
    unwrap,
)
from phylo_ppl.inference.storage import inputs_of
from phylo_ppl.kernels.process import Process

type PerDraw = Callable[[Process, Array, Array], Any]
"""A function of a draw's process, its tips and the draw's position among all the draws."""

_BYTES_A_BATCH = 2**24
_MOST_DRAWS_A_BATCH = 250


@dataclass(frozen=True)
class ChainPosterior:
    """One `PhyloCTMC` site of a model, with the draws of the model's parameters."""

    problem: Problem
    site: str
    space: StateSpace
    batch: dict[str, list[Any]]
    """The dimensions of the site's batch axes, with their labels."""
    values: dict[str, np.ndarray]
    """The parameters, with chains and draws along one leading axis."""
    draws: dict[str, np.ndarray]
    """The coordinates `chain` and `draw`."""

    @classmethod
    def find(
        cls,
        model: ModelFunction,
        idata: Draws,
        tree: Tree | None,
        data: Any,
        site: str | None,
        num_draws: int | None,
    ) -> "ChainPosterior":
        """Trace a model to find its site. The arguments are those of `ancestral_states`."""
        if tree is None or (data is None and isinstance(idata, xr.DataTree) and "data" in idata):
            own_tree, own_data = inputs_of(idata)
            tree, data = tree or own_tree, own_data if data is None else data
        problem = Problem.checked(model, tree, data)

        def read(trace: Trace) -> "ChainPosterior":
            name = _choose_site(trace, site)
            chain, tips = chain_of(trace[name]), trace[name]["value"]
            assert chain is not None
            if (chain.tree.tip_names, chain.tree.num_nodes) != (tree.tip_names, tree.num_nodes):
                raise DataError(f"The site {name!r} is on another tree than the model was given.")
            shapes = {n: np.shape(s["value"]) for n, s in trace.items() if is_latent(s)}
            values, draws = read_draws(idata, shapes, num_draws)
            batch = _batch_axes(problem, trace[name])
            return cls(problem, name, state_space(problem, chain, tips), batch, values, draws)

        return problem.inspect(read)

    @property
    def num_draws(self) -> int:
        """The number of draws in all chains together."""
        return len(self.draws["chain"]) * len(self.draws["draw"])

    def map(
        self, function: PerDraw, description: str, progress_bar: bool, offset: int = 0
    ) -> Iterator[Any]:
        """Yield a function's results for one batch of draws after another, as NumPy arrays.

        `offset` is added to the positions that it gets: a seed, which needs no new compilation.
        """

        def of_draw(values: dict[str, Array], index: Array, arrays: list[Array]) -> Any:
            model = handlers.substitute(self.problem.bind(arrays), data=values)
            site = handlers.trace(model).get_trace()[self.site]
            chain, mask = unwrap(site["fn"])
            # Data that are masked out did not inform the posterior, so they count as missing.
            tips = jnp.where(mask[..., None, None], chain.as_tips(site["value"]), 1.0)
            shape = (*map(len, self.batch.values()), *chain.event_shape)
            return function(chain.process, jnp.broadcast_to(tips, shape), index)

        arrays = self.problem.arrays
        program = Program(of_draw, self._values_at(np.int64(0)), 0, arrays)
        draw_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(program.outputs))
        size = int(np.clip(_BYTES_A_BATCH // draw_bytes, 1, _MOST_DRAWS_A_BATCH))

        def run(first: int, report: Report) -> Any:
            count = min(size, self.num_draws - first)
            indices = np.minimum(first + np.arange(size), self.num_draws - 1)
            results = _run_batch(program, self._values_at(indices), indices + offset, count, arrays)
            report(count)
            return jax.tree.map(lambda array: np.asarray(array)[:count], results)

        with progress(description, self.num_draws, progress_bar, delay=2) as bar:
            # The first batch runs alone, so that the program is compiled once.
            yield run(0, bar.update)
            yield from in_threads(run, range(size, self.num_draws, size), bar)

    def _values_at(self, indices: Any) -> dict[str, np.ndarray]:
        return {name: value[indices] for name, value in self.values.items()}

    def impossible_draw(self, index: int) -> DataError:
        """Explain why the data have no probability at one of the draws."""
        return explain_failure(self.problem, self._values_at(index))


@jax.jit(static_argnums=0)
def _run_batch(
    program: Program, values: dict[str, Array], indices: Array, count: int, arrays: list[Array]
) -> Any:
    def one(position: Array, results: Any) -> Any:
        result = program(jax.tree.map(lambda v: v[position], values), indices[position], arrays)
        return jax.tree.map(lambda all, new: all.at[position].set(new), results, result)

    empty = jax.tree.map(lambda x: jnp.zeros((len(indices), *x.shape), x.dtype), program.outputs)
    return lax.fori_loop(0, count, one, empty)


def _choose_site(trace: Trace, wanted: str | None) -> str:
    names = [name for name, site in trace.items() if chain_of(site) is not None]
    if not names:
        raise DataError("The model has no PhyloCTMC site, so it has no states on the tree.")
    if wanted is None and len(names) > 1:
        raise DataError(f"The model has several sites: {list_some(names)}. Choose one with site=.")
    if wanted is not None and wanted not in names:
        raise unknown_name("PhyloCTMC site", wanted, names)
    return wanted or names[0]


def _batch_axes(problem: Problem, site: dict[str, Any]) -> dict[str, list[Any]]:
    shape = np.broadcast_shapes(site["fn"].shape()[:-2], np.shape(site["value"])[:-2])
    axes: dict[str, list[Any]] = {f"batch_{n}": list(range(s)) for n, s in enumerate(shape[:-1])}
    if shape:
        source = source_of(problem, site["value"])
        named = source is not None and source.num_characters == shape[-1]
        axes["character"] = list(source.names if source and named else range(shape[-1]))
    return axes
