"""Priors that are explored on another scale than NumPyro's own. Their densities do not change."""

from collections.abc import Mapping

import jax.numpy as jnp
from numpyro.distributions import Distribution, Independent, biject_to, constraints, transforms
from numpyro.primitives import Messenger

from phylo_ppl.data.arrays import Array


class _ReachedThrough(constraints.Constraint):
    """The values of a transform, through which samplers and optimizers reach them."""

    def __init__(self, transform: transforms.Transform) -> None:
        self.transform = transform

    @property
    def event_dim(self) -> int:
        return self.transform.codomain.event_dim

    def __call__(self, value: Array) -> Array:
        return self.transform.codomain(value)

    def feasible_like(self, prototype: Array) -> Array:
        return self.transform(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


biject_to.register(_ReachedThrough, lambda constraint: constraint.transform)


class OnOwnScale(Independent):
    """The same prior, explored through a transform from the real numbers onto its support."""

    pytree_data_fields = ("transform",)

    def __init__(self, prior: Distribution, transform: transforms.Transform) -> None:
        self.transform = transform
        super().__init__(prior, 0)

    @property
    def support(self) -> constraints.Constraint:
        missing = self.event_dim - self.transform.codomain.event_dim
        return _ReachedThrough(transforms.IndependentTransform(self.transform, missing))


class OnRootScale(OnOwnScale):
    """A rate's prior, sampled by the square root above a unit and by the logarithm below it.

    If the unit is the rate of one event, the root of a count has the same error whatever the
    count. On a log scale, a rate that may be 0 has a flat floor and a wall, which needs short
    steps; and two rates that can stand in for each other lie along an L with a sharp corner.
    """

    def __init__(self, prior: Distribution, unit: Array) -> None:
        in_units = transforms.AffineTransform(0.0, unit, domain=constraints.positive)
        parts = [transforms.SoftplusTransform(), transforms.PowerTransform(2.0), in_units]
        super().__init__(prior, transforms.ComposeTransform(parts))


class on_root_scale(Messenger):
    """Put sites on the root scale, each with its unit, if their priors span all positive values."""

    def __init__(self, units: Mapping[str, Array]) -> None:
        super().__init__()
        self.units = units

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "sample" and msg["name"] in self.units:
            support = msg["fn"].support
            if getattr(support, "base_constraint", support) is constraints.positive:
                msg["fn"] = OnRootScale(msg["fn"], self.units[msg["name"]])
