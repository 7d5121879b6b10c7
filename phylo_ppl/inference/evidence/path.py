"""A model rewritten so that tempering its likelihood leads to a reference, not to its prior.

The sampler raises data sites to a power b. With a data site for prior / reference and a factor
for its inverse, that gives ``(likelihood x prior) ** b x reference ** (1 - b)`` (Fan et al. 2011).
The sites that NUTS does not sample keep their priors as their reference.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import Delta, biject_to

from phylo_ppl.data import Tree
from phylo_ppl.inference.batches import map_draws
from phylo_ppl.inference.chains import Density
from phylo_ppl.inference.evidence.reference import Mixture
from phylo_ppl.inference.likelihood import log_density, observed_sites
from phylo_ppl.inference.moves import plan
from phylo_ppl.inference.problem import Problem, Site, Trace, is_data, is_latent

POSITION = "_position"
"""The site that records where the sampler is."""


@dataclass(frozen=True)
class Path:
    """The densities between a reference and a posterior. All of them share one compilation."""

    density: Density
    is_fitted: bool = False
    """Whether the reference is a `Mixture`, rather than the prior."""

    @classmethod
    def of(cls, problem: Problem) -> "Path":
        """Start from the prior."""

        def read(trace: Trace) -> tuple[dict[str, tuple[int, ...]], list[str]]:
            return plan(trace)[0], [n for n in observed_sites(trace) if not is_data(trace[n])]

        shapes, factors = problem.inspect(read)

        def model(tree: Tree, inputs: tuple) -> None:
            data, mixture, is_fitted = inputs
            with handlers.block(hide=factors), handlers.trace() as trace:
                replace(problem, tree=tree, data=data).bind()()
            position, log_prior = _unconstrained(trace, shapes)
            numpyro.deterministic(POSITION, position)
            gap = jnp.where(is_fitted, log_prior - mixture.log_density(position), 0.0)
            weight = gap + sum(log_density(trace[n]) for n in factors)
            numpyro.factor("_reference", -gap)
            numpyro.sample("_weight", Delta(0.0, weight, validate_args=False), obs=0.0)

        size = sum(int(np.prod(shape)) for shape in shapes.values())
        unused = Mixture.fitted(np.zeros((1, size)))
        return cls(Density.of(Problem(model, problem.tree, (problem.data, unused, np.False_))))

    def starting_from(self, mixture: Mixture) -> "Path":
        """Return the path from another reference."""
        problem = self.density.problem
        problem = replace(problem, data=(problem.data[0], mixture, np.True_))
        return Path(replace(self.density, problem=problem), is_fitted=True)

    def draw_from_reference(self, count: int, offset: int) -> np.ndarray:
        """Return the log of the posterior over the reference, at independent draws from that."""
        problem = self.density.problem

        def fitted(tree: Tree, inputs: tuple) -> None:
            free = self.density.target().split(inputs[1].draw(numpyro.prng_key())[0])

            def value(site: Site) -> Any:
                is_free = is_latent(site) and site["name"] in free
                return biject_to(site["fn"].support)(free[site["name"]]) if is_free else None

            handlers.substitute(problem.model, substitute_fn=value)(tree, inputs)

        def log_weight(trace: Trace, _: Array) -> Array:
            return sum((log_density(s) for s in trace.values() if is_data(s)), jnp.zeros(()))

        drawn = replace(problem, model=fitted) if self.is_fitted else problem
        return np.concatenate(list(map_draws(log_weight, drawn, {}, count, "", False, offset)))


def _unconstrained(trace: Trace, shapes: dict[str, tuple[int, ...]]) -> tuple[Array, Array]:
    """Return the position of a trace, and the log density of its prior there."""
    free, total = {}, jnp.zeros(())
    for name in shapes:
        value, transform = trace[name]["value"], biject_to(trace[name]["fn"].support)
        free[name] = transform.inv(value)
        total += log_density(trace[name]) + transform.log_abs_det_jacobian(free[name], value).sum()
    return ravel_pytree(free)[0].astype(float), total
