"""Reuse of compiled code between calls, keyed on what a model computes."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax


class Program:
    """Functions of a model, equal to others if they trace to the same program.

    Pass one as a static argument of `jax.jit`. Keyed on the model itself, a compiled sampler
    would be missed for each new but equal model, and would go stale without a word when a
    variable that the model reads is changed.
    """

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        self.function = function
        lowered = jax.jit(lambda *arguments: function(*arguments), keep_unused=True).lower(
            *examples
        )
        self.outputs = lowered.out_info
        self._key = hashlib.sha256(lowered.as_text().encode()).digest(), lowered.out_tree

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key
