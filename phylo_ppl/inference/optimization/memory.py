"""Searches that are kept between calls, since tracing a model takes longer than a small fit."""

import dataclasses
from collections.abc import Hashable
from functools import lru_cache
from types import FunctionType
from typing import Any

import jax
import numpy as np
import pandas as pd

from phylo_ppl.inference.likelihood import SiteNames
from phylo_ppl.inference.optimization.search import Search
from phylo_ppl.inference.optimization.surface import Surface
from phylo_ppl.inference.problem import Problem


@dataclasses.dataclass(frozen=True)
class _Request:
    problem: Problem = dataclasses.field(compare=False)
    likelihood: SiteNames = dataclasses.field(compare=False)
    contents: Hashable

    def search(self) -> Search:
        return Search.over(Surface.of(self.problem, self.likelihood))


_remembered = lru_cache(maxsize=4)(_Request.search)


def search_over(problem: Problem, likelihood: SiteNames) -> Search:
    """Prepare a search, or recall that of an equal ready-made model on equal inputs."""
    # A user's function may read a global variable that has changed since the last call.
    if not getattr(problem.model, "is_immutable", False):
        return _Request(problem, likelihood, None).search()
    return _remembered(_Request(problem, likelihood, _contents((problem, likelihood), ())))


def _contents(value: Any, within: tuple[int, ...]) -> Any:
    """Return what a value holds, down to the variables that its functions close over."""
    if id(value) in within:
        return within.index(id(value))
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        return value.shape, value.dtype, np.asarray(value).tobytes()
    if isinstance(value, pd.DataFrame | pd.Series):
        table = pd.DataFrame(value)
        rows = pd.util.hash_pandas_object(table).to_numpy().tobytes()
        return type(value), tuple(table.columns), tuple(map(repr, table.dtypes)), rows
    parts, kind = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        kind, parts = value.__code__, [*cells, value.__defaults__, value.__kwdefaults__]
    elif len(parts) == 1 and parts[0] is value:
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            # What cannot be looked into or hashed equals nothing, so the model is traced anew.
            return (type(value), value) if isinstance(value, Hashable) else object()
        kind, parts = type(value), [getattr(value, f.name) for f in dataclasses.fields(value)]
    return kind, *(_contents(part, (*within, id(value))) for part in parts)
