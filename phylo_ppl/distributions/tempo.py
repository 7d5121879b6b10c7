"""A rate in a tree of unknown age."""

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution, biject_to, constraints, transforms

from phylo_ppl.data.arrays import Array


class _OverTime(constraints.Constraint):
    def __init__(self, base: constraints.Constraint, time: Array) -> None:
        self.base, self.time = base, time

    def __call__(self, value: Array) -> Array:
        return self.base(value)

    def feasible_like(self, prototype: Array) -> Array:
        return self.base.feasible_like(prototype)

    def tree_flatten(self) -> tuple:
        return (self.base, self.time), (("base", "time"), {})


@biject_to.register(_OverTime)
def _shifted(constraint: _OverTime) -> transforms.Transform:
    shift = transforms.AffineTransform(-jnp.log(constraint.time), 1.0)
    return transforms.ComposeTransform([shift, biject_to(constraint.base)])


class RateOverTime(Distribution):
    """A rate's prior, unchanged, for which NUTS samples the log of rate x `time`.

    The data fix that product, and would otherwise tie the rate to the ages along a curved ridge.
    """

    pytree_data_fields = ("prior", "time")

    def __init__(self, prior: Distribution, time: Array) -> None:
        self.prior, self.time = prior, time
        super().__init__()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """That of the prior."""
        return _OverTime(self.prior.support, self.time)

    def log_prob(self, value: Array, intermediates: list[Any] | None = None) -> Array:
        """Return the prior's log density."""
        return self.prior.log_prob(value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw from the prior."""
        return self.prior.sample(key, sample_shape)
